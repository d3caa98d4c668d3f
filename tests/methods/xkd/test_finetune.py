"""--mode finetune: its recipe, optimiser and scores, and its runs through the command line."""

import csv
import itertools
import math
import shutil

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score

import train_xkd as xkd
from common import checkpoint, optim
from common.data.video import write_video
from common.errors import UserError
from common.methods.xkd.data import read_labelled
from tests.helpers import ROOT, assert_same_run, column, newest, read_rows, run
from tests.methods.xkd.helpers import parse, parse_new_run, save_as_published, write_sound

SCRIPT = "train_xkd.py"
FINETUNE = ["--mode", "finetune", "--modality"]
PITCHES = {"<low>": 300, "mid": 900, "=high": 2000}
TWO = {"classes": ["a", "b"], "multi_label": False}


@pytest.fixture(scope="module")
def sounds(tmp_path_factory):
    """Three tones in three formats, with a table of one label a file and a table of several."""
    folder, rng = tmp_path_factory.mktemp("sounds"), np.random.default_rng(0)
    one, several = ["path,label,fold"], ["path,labels,fold"]
    for number in range(21):
        label, pitch = list(PITCHES.items())[number % 3]
        suffix, rate = [(".wav", 8000), (".flac", 11025), (".mp3", 16000)][number // 3 % 3]
        times = np.arange(rng.integers(rate // 2, 2 * rate)) / rate
        wave = np.sin(2 * np.pi * pitch * times) / 3
        wave += rng.normal(0, 0.1 if number % 2 else 0.001, len(times))
        write_sound(folder / f"{number}{suffix}", wave, rate)
        one.append(f"{number},{label},{1 + (number < 16)}")
        several.append(f"{number},{label}{';hiss' * (number % 2)},{1 + (number < 16)}")
    (folder / "one.csv").write_text("\n".join(one))
    (folder / "several.csv").write_text("\n".join(several))
    return folder


@pytest.fixture(scope="module")
def flags(sounds, export):
    """16 files to train on and 5 to score, in 20 steps."""
    data = ["--data_dir", sounds, "--label_train", sounds / "one.csv", "--fold", 1]
    recipe = "--batch_size 8 --epochs 10 --warmup_epochs 1 --base_lr 0.02 --log_every 1"
    return [*FINETUNE, "audio", "--init", export, *data, *recipe.split()]


@pytest.fixture(scope="module")
def trained(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    assert "warning" not in run(SCRIPT, *flags, "--out_dir", folder).stderr
    return folder


def test_each_layer_has_its_rate_and_only_matrices_decay():
    args = parse(*FINETUNE, "video", "--layer_decay", 0.5)  # of two blocks
    model = xkd.Classifier(TWO, args)
    optimizer = xkd.layerwise_adamw(model, args)
    optim.set_lr(optimizer, 8)
    groups = {p: group for group in optimizer.param_groups for p in group["params"]}
    assert groups.keys() == set(model.parameters())
    for name, rate, decay in [
        ("backbone.cls_token", 1, 0),
        ("backbone.enc_pos_embed", 1, 0),
        ("backbone.cuboid_embed.proj.weight", 1, 0.05),
        ("backbone.encoder.blocks.0.attn.qkv.weight", 2, 0.05),
        ("backbone.encoder.blocks.1.mlp.fc1.bias", 4, 0),
        ("backbone.encoder_norm.weight", 8, 0),
        ("head.weight", 8, 0.05),
    ]:
        group = groups[model.get_parameter(name)]
        assert (group["lr"], group["weight_decay"]) == (rate, decay), name


def test_a_published_checkpoint_gives_its_student(tmp_path):
    pretrained = xkd.XKD(parse())
    torch.nn.init.normal_(pretrained.students["audio"].backbone.cls_token)
    path = save_as_published(pretrained.state_dict(), tmp_path)
    args = parse(*FINETUNE, "audio", "--init", path)
    model = xkd.Classifier(TWO, args)
    xkd.start({"audio": model}, args)
    expected = pretrained.students["audio"].backbone.state_dict()
    torch.testing.assert_close(model.backbone.state_dict(), expected, rtol=0, atol=0)


def test_a_start_of_the_other_modality_is_named(export):
    args = parse(*FINETUNE, "video", "--init", export / "audio_student.safetensors")
    with pytest.raises(UserError, match=r"no video backbone in .*audio_student"):
        xkd.start({"video": xkd.Classifier(TWO, args)}, args)


def test_views_are_averaged_as_published():
    args = parse(*FINETUNE, "audio")
    logits = torch.tensor([[[0, math.log(3)], [math.log(9), 0]]])  # one file, two views
    for multi_label, expected in ((False, [0.575, 0.425]), (True, [0.75, 1 / (1 + 3**-0.5)])):
        model = xkd.Classifier(TWO | {"multi_label": multi_label}, args)
        model.forward = lambda inputs: logits[0]
        assert model.probabilities(torch.zeros(1, 2, 8000))[0].tolist() == pytest.approx(expected)


def test_accuracy_and_its_baselines():
    scores = -torch.arange(7.0).expand(8, -1)  # class 0 is first, and class 6 is last
    about = {"classes": [*"abcdefg"], "commonest": [*"bcdeg"]}
    metrics = xkd.accuracy(scores, torch.tensor([0, 0, 0, 1, 4, 5, 6, 6]), 8, about)
    assert (metrics["top1"], metrics["top5"]) == (3 / 8, 5 / 8)
    assert [metrics["top1_low"], metrics["top1_high"]] == pytest.approx([0.137, 0.694], abs=1e-3)
    assert (metrics["largest_class"], metrics["largest_5_classes"]) == (1 / 8, 4 / 8)


def test_mean_average_precision_and_that_of_every_order():
    labels = torch.tensor([[1, 0, 0], [0, 1, 0], [1, 0, 0], [0, 0, 0]]).bool()
    metrics = xkd.mean_precision(-torch.arange(4.0)[:, None].expand(-1, 3), labels)
    assert metrics["mAP"] == pytest.approx(((1 + 2 / 3) / 2 + 1 / 2) / 2)
    orders = itertools.product(labels.T[:2], itertools.permutations(range(4)))
    chance = np.mean([average_precision_score(*pair) for pair in orders])
    assert metrics["mAP_chance"] == pytest.approx(chance)


@pytest.mark.slow
def test_what_a_run_leaves(trained):
    last = read_rows(trained)[-1]
    assert (last["val/top1"], last["val/largest_class"], last["val/clips"]) == (1, 0.2, 5)
    assert newest(trained)["progress"]["baselines"]["val/top1"][0] == 0.2
    assert "Confusion matrix" in (trained / "report.html").read_text()
    assert not (trained / "best.pt").exists()


@pytest.mark.slow
def test_load_names_the_classes(sounds, trained):
    classifier = xkd.load(trained)
    rows = classifier.predict([sounds / "16.mp3", sounds / "17.mp3", sounds / "18.wav"])
    assert [next(iter(row)) for row in rows] == ["mid", "=high", "<low>"]
    assert set(rows[0]) == set(classifier.classes) and sum(rows[0].values()) == pytest.approx(1)
    assert len(classifier.predict([sounds / "0.wav"], top=1)[0]) == 1
    assert classifier.predict([]) == []
    with pytest.raises(UserError, match=r"cannot read .*one\.csv"):
        classifier.predict([sounds / "one.csv"])


@pytest.mark.slow
def test_lists_given_to_eval_replace_the_runs_own(sounds, trained, tmp_path):
    def scored(*flags):
        return run(SCRIPT, "--mode", "eval", "--checkpoint", trained, *flags).metrics["val/clips"]

    assert scored("--label_val", sounds / "one.csv", "--fold", 2, "--allow_overlap") == 16
    for name in ("train/mid/1.wav", "val/mid/19.wav", "val/=high/20.wav"):
        (tmp_path / name).parent.mkdir(parents=True)
        shutil.copy(sounds / name.split("/")[-1], tmp_path / name)
    assert scored("--data_dir", tmp_path, "--label_train", tmp_path) == 2


@pytest.mark.slow
def test_an_export_evaluates_and_predicts_as_its_run_does(sounds, trained, tmp_path):
    run(SCRIPT, "--mode", "export", "--checkpoint", trained, "--output", tmp_path)
    source = ["--checkpoint", tmp_path / "classifier.safetensors"]
    assert {"step": 20, **run(SCRIPT, "--mode", "eval", *source).metrics} == read_rows(trained)[-1]

    predict = ["--mode", "predict", *source, "--top", 1, "--input"]
    ((name, probability),) = xkd.load(trained).predict([sounds / "2.wav"], top=1)[0].items()
    line = f"{sounds / '2.wav'}: {name} {probability:.3f}\n"
    assert run(SCRIPT, *predict, sounds / "2.wav").stdout == line
    assert line in run(SCRIPT, *predict, sounds, "--output", tmp_path, "--nproc", 2).stdout
    with (tmp_path / "classes.csv").open() as file:
        classes = [row["class"] for row in csv.DictReader(file)]
    assert classes == ["<low>", "mid", "'=high"] * 7


@pytest.mark.slow
def test_a_run_goes_on_without_its_starting_files(flags, export, trained, tmp_path):
    start = shutil.copytree(export, tmp_path / "start")
    command = [SCRIPT, *flags, "--init", start, "--out_dir", tmp_path / "run"]
    run(*command, "--stop_after", 3)
    shutil.rmtree(start)
    run(*command, "--workers", 2)
    assert_same_run(trained, tmp_path / "run")


@pytest.mark.slow
def test_a_probe_of_several_labels_leaves_the_backbone_as_it_was(flags, sounds, export, tmp_path):
    more = ["--label_train", sounds / "several.csv", "--freeze_backbone", "--nproc", 2]
    run(SCRIPT, *flags, *more, "--label_smoothing", 0, "--out_dir", tmp_path)
    last = read_rows(tmp_path)[-1]
    assert last["val/mAP"] > 0.9 > last["val/mAP_chance"] and "val/top1" not in last
    assert column(tmp_path, "loss")[0] == pytest.approx(math.log(2), abs=0.02)
    start = checkpoint.load(export / "audio_student.safetensors")["model"]
    backbone = xkd.load(tmp_path).model.backbone
    torch.testing.assert_close(backbone.state_dict(), start, rtol=0, atol=0)


@pytest.fixture(scope="module")
def silent_videos(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("silent"), np.random.default_rng(0)
    for split, shade in itertools.product(("train", "val"), ("dark", "light")):
        frames = rng.integers(60 if shade == "dark" else 256, size=(6, 24, 32, 3), dtype=np.uint8)
        write_video(folder / split / shade / "0.mp4", frames, 4)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("modality, tokens", [("video", 1568), ("audio", 560)])
def test_the_published_size_takes_a_step(modality, tokens, silent_videos, sounds):
    """In this process, as a run would spend most of its time on evaluating and saving."""
    folder = silent_videos if modality == "video" else sounds
    table = ["--label_train", sounds / "one.csv", "--fold", 1] if modality == "audio" else []
    args = parse_new_run(*FINETUNE, modality, "--data_dir", folder, *table, "--workers", 0)
    sets = read_labelled(args)
    samples, model = xkd.LabelledSamples(sets.train, args), xkd.Classifier(sets.about, args)
    batch = torch.utils.data.default_collate([samples.load(0, np.random.default_rng(0))])
    inputs = samples.view(batch)
    assert model.backbone.embed(inputs).shape == (1, 1 + tokens, 768)

    optimizer = xkd.layerwise_adamw(model, args)
    watched = [model.head.weight, model.backbone.enc_pos_embed]
    before = [weight.detach().clone() for weight in watched]
    xkd.classification_loss(model(inputs), batch["label"], args.label_smoothing).backward()
    optimizer.step()
    assert all(weight.isfinite().all() for weight in model.parameters())
    assert not any(now.equal(then) for now, then in zip(watched, before, strict=True))


@pytest.mark.slow
def test_an_edited_copys_flag_acts_in_fine_tuning_and_in_prediction(silent_videos, tmp_path):
    """The copy's flag scales the logits, so at 0 every class is as likely as the other."""
    script, folder = tmp_path / "my_idea.py", tmp_path / "run"
    text = (ROOT / SCRIPT).read_text()
    edits = {
        '    add("--recon_coeff"': '    add("--logit_coeff", 1.0, "a factor", type=float)\n',
        "self.head(self.dropout(": "self.args.logit_coeff * ",
    }
    for place, addition in edits.items():
        assert text.count(place) == 1
        text = text.replace(place, addition + place)
    script.write_text(text)
    flags = ["--preset", "tiny", "--data_dir", silent_videos, "--epochs", 5, "--transcode"]
    flags += ["--batch_size", 2]
    flags += ["--logit_coeff", 0, "--cmkd_coeff", 2, "--log_every", 1, "--out_dir", folder]
    said = run(script, *FINETUNE, "video", *flags).stderr
    assert column(folder, "loss") == pytest.approx([math.log(2)] * 5)
    assert "--cmkd_coeff has no effect" in said and "--logit_coeff" not in said
    assert "learned nothing" in said and "true: " in (folder / "report.html").read_text()

    predict = ["--mode", "predict", "--checkpoint", folder, "--input", silent_videos]
    assert run(script, *predict).stdout.count("dark 0.500, light 0.500") == 4
    assert "--logit_coeff" in run(SCRIPT, *predict, code=2).stderr
