"""--mode finetune: its recipe, optimiser and scores, and its runs through the command line."""

import csv
import itertools
import math
import shutil
from operator import itemgetter

import numpy as np
import pytest
import torch
from scipy.fft import dct
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import PredefinedSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.utils.data import default_collate

import train_xkd as xkd
from common import checkpoint, optim
from common.backbones import model_path
from common.data.video import write_video
from common.errors import UserError
from common.methods.xkd.data import read_labelled
from common.methods.xkd.media import Clips
from common.methods.xkd.sound import log_mel, read_sound
from tests.helpers import ROOT, assert_same_run, column, newest, read_rows, run
from tests.methods.xkd.helpers import parse, parse_new_run, save_as_published, write_sound

SCRIPT = "train_xkd.py"
FINETUNE = ["--mode", "finetune", "--modality"]
PITCHES = {"<low>": 300, "mid": 900, "=high": 2000}
TWO = {"classes": ["a", "b"], "multi_label": False}


def read_table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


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
    metrics = xkd.mean_precision(-torch.arange(4.0)[:, None].expand(-1, 3), labels, 4)
    assert metrics["mAP"] == pytest.approx(((1 + 2 / 3) / 2 + 1 / 2) / 2)
    orders = itertools.product(labels.T[:2], itertools.permutations(range(4)))
    chance = np.mean([average_precision_score(*pair) for pair in orders])
    assert metrics["mAP_chance"] == pytest.approx(chance)
    assert 0 < metrics["mAP_low"] < 0.25 and metrics["mAP_high"] > 0.9, "of three positives"


@pytest.mark.slow
def test_what_a_run_leaves(trained):
    last = read_rows(trained)[-1]
    assert (last["val/top1"], last["val/largest_class"], last["val/clips"]) == (1, 0.2, 5)
    assert newest(trained)["progress"]["baselines"]["val/top1"][0] == 0.2
    page = (trained / "report.html").read_text()
    assert "Confusion matrix" in page and "<td>&lt;low&gt;<td>1<td>1<td>1" in page
    assert "16 files to train on and 5 to score" in page and "surest mistakes" not in page
    assert not (trained / "best.pt").exists()
    rows = read_table(trained / "val_predictions.csv")
    assert [row["prediction"] for row in rows] == [row["label"] for row in rows]
    assert rows[0]["path"].endswith("16.mp3") and float(rows[0]["mid"]) > 0.5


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
    classes = [row["class"] for row in read_table(tmp_path / "classes.csv")]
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


@pytest.mark.slow
def test_all_folds_of_a_probe_on_an_image_vit(sounds, image_vit, tmp_path):
    """The features are computed once, a stopped command goes on, and each fold is a run."""
    flags = [*FINETUNE, "audio", "--data_dir", sounds, "--label_train", sounds / "one.csv"]
    flags += ["--image_vit", image_vit, "--base_lr", 0.02, "--epochs", 10, "--workers", 0]
    folder = tmp_path / "all"
    said = run(SCRIPT, *flags, "--fold", "all", "--out_dir", folder, "--stop_after", 4).stdout
    assert "--preset small, for 21 files" in said and said.count("\n0 of 21 rows") == 1
    assert not (folder / "folds.csv").exists()  # its scores would be of half-trained models
    assert "--fold all" in run(SCRIPT, *flags, "--fold", 1, "--out_dir", folder, code=2).stderr
    said = run(SCRIPT, "--resume", folder).stdout
    headline, page, command = said.splitlines()[-3:]
    assert headline in (folder / "report.html").read_text() and page.endswith("all/report.html")
    assert "fold_2" in command and said.count("--mode predict") == 1
    run(SCRIPT, *flags, "--fold", 2, "--out_dir", tmp_path / "one")
    assert_same_run(folder / "fold_2", tmp_path / "one")

    args = newest(folder / "fold_1")["args"]
    assert args["encoder"] == "16,2,2" and 1.5 < args["clip_duration"] <= 2
    scores = [column(folder / f"fold_{fold}", "val/top1")[-1] for fold in (1, 2)]
    found = [float(row["score"]) for row in read_table(folder / "folds.csv")]
    assert found == pytest.approx([*scores, np.mean(scores), np.std(scores, ddof=1)])
    assert column(folder / "fold_1", "loss")[-1] < math.log(3)
    saved = read_table(folder / "fold_1/val_predictions.csv")[0]
    (predicted,) = xkd.load(folder / "fold_1").predict([saved["path"]])
    assert predicted["mid"] == pytest.approx(float(saved["mid"]), abs=1e-5)


@pytest.mark.slow
def test_each_fold_keeps_its_choice_of_copies_when_they_no_longer_fit(tmp_path):
    rng, lines = np.random.default_rng(0), ["path,label,fold"]
    for number in range(4):  # the first has too many frames to be kept in memory
        frames = rng.integers(256, size=(4, 16, 16, 3), dtype=np.uint8)
        frames = frames.repeat(1 if number else 250, axis=0)
        write_video(tmp_path / f"data/{number}.mp4", frames, len(frames))
        lines.append(f"{number}.mp4,c{number % 2},{1 + number // 2}")
    (tmp_path / "t.csv").write_text("\n".join(lines))
    flags = [*FINETUNE, "video", "--data_dir", tmp_path / "data", "--preset", "tiny", "--epochs", 3]
    flags += ["--label_train", tmp_path / "t.csv", "--fold", "all", "--out_dir", tmp_path / "run"]
    said = run(SCRIPT, *flags, "--stop_after", 1).stdout
    assert said.count("training on small copies") == 1
    run(SCRIPT, *flags, "--cache_dir", tmp_path / "t.csv" / "unwritable")
    saved = [newest(tmp_path / f"run/fold_{fold}") for fold in (1, 2)]
    assert [(each["step"], each["args"]["transcode"]) for each in saved] == [(3, False), (3, True)]


@pytest.mark.slow
def test_the_default_beats_logistic_regression_on_esc10(real_data, tmp_path):
    """On four files of each class in each of two folds, beside the moments of 20 MFCCs."""
    try:
        model_path(xkd.IMAGE_VITS["small"], "")
    except UserError as error:
        pytest.skip(str(error))
    rows = sorted(read_table(real_data / "esc10/esc10.csv"), key=itemgetter("fold", "category"))
    rows = rows[:160:2]
    lines = [f"{row['filename']},{row['category']},{row['fold']}" for row in rows]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,fold", *lines]))
    data = ["--data_dir", real_data / "esc10", "--label_train", tmp_path / "labels.csv"]
    run(SCRIPT, *FINETUNE, "audio", *data, "--fold=all", "--workers=0", "--out_dir", tmp_path)

    paths = [real_data / "esc10/audio" / row["filename"] for row in rows]
    waves = torch.tensor(np.stack([read_sound(path, 0, 80000, 16000) for path in paths]))
    mfccs = dct(log_mel(waves, 16000, 1024, 512, 64)[:, 0].numpy(), axis=1)[:, :20]
    features = np.hstack([mfccs.mean(2), mfccs.std(2), np.diff(mfccs).std(2)])
    folds = PredefinedSplit([int(row["fold"]) for row in rows])
    peer = make_pipeline(StandardScaler(), LogisticRegression())
    theirs = cross_val_score(peer, features, [row["category"] for row in rows], cv=folds).mean()
    ours = float(read_table(tmp_path / "folds.csv")[-2]["score"])
    print(f"ours {ours:.3f}, MFCCs {theirs:.3f}")
    assert ours > theirs > 0.5


def test_masks_hide_stripes_of_the_spectrogram(sounds):
    def view(*masks):
        table = ["--label_train", sounds / "one.csv", "--fold", 1, "--spec_masks", *masks]
        flags = ["--preset=tiny", "--freq_scale", 1, 1, "--time_scale", 1, 1]
        flags += ["--virtual_crop_scale", 1, 1, "--data_dir", sounds, *table]
        args = parse_new_run(*FINETUNE, "audio", *flags)
        samples = xkd.LabelledSamples(read_labelled(args).train, args)
        return samples.view(default_collate([samples.load(1, np.random.default_rng(0))]))[0, 0]

    plain, masked = view(0, 0), view(9, 19)
    is_changed = (plain - masked).abs() > 1e-4
    assert 0 < is_changed.all(1).sum() <= 18 and 0 < is_changed.all(0).sum() <= 38
    assert (masked[is_changed] - plain.mean()).abs().max() < 1e-4


def test_mixup_mixes_labels_as_it_mixes_pixels(tmp_path):
    for split, shade in itertools.product(("train", "val"), (0, 240)):
        frames = np.full((4, 16, 16, 3), shade + (split == "val") * 8, np.uint8)
        write_video(tmp_path / split / str(shade) / "0.mp4", frames, 4)
    args = parse_new_run(*FINETUNE, "video", "--preset=tiny", "--data_dir", tmp_path, "--mixup=2")
    samples = xkd.LabelledSamples(read_labelled(args).train, args)
    batch = default_collate([samples.load(0, np.random.default_rng(seed)) for seed in range(8)])
    light = batch["video"].float().flatten(1).mean(1) / 240
    assert light.max() > 0.2
    torch.testing.assert_close(
        batch["label"], torch.stack([1 - light, light], 1), atol=0.02, rtol=0
    )


@pytest.mark.parametrize("seconds, clips", [(0.5, 1), (1.02, 1), (1.5, 3), (7.5, 8)])
def test_views_cover_a_sound(seconds, clips, tmp_path):
    wave = np.linspace(0.1, 0.9, round(8000 * seconds))
    write_sound(tmp_path / "a.wav", wave, 8000)
    views = Clips([tmp_path / "a.wav"], ["audio"], parse(*FINETUNE, "audio")).load(0)["audio"]
    heard = np.sort(views[views > 0])
    assert len(views) == clips and np.diff([0.1, *heard, 0.9]).max() < 0.01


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
    """With one block, and in this process: a run would mostly evaluate and save."""
    folder = silent_videos if modality == "video" else sounds
    table = ["--label_train", sounds / "one.csv", "--fold", 1] if modality == "audio" else []
    flags = ["--preset=paper", "--encoder=768,1,12", "--workers=0"]
    args = parse_new_run(*FINETUNE, modality, "--data_dir", folder, *table, *flags)
    sets = read_labelled(args)
    samples, model = xkd.LabelledSamples(sets.train, args), xkd.Classifier(sets.about, args)
    batch = default_collate([samples.load(0, np.random.default_rng(0))])
    inputs = samples.view(batch)
    assert model.backbone.embed(inputs).shape == (1, 1 + tokens, 768)

    optimizer = xkd.layerwise_adamw(model, args)
    watched = [model.head.weight, model.backbone.enc_pos_embed]
    before = [weight.detach().clone() for weight in watched]
    xkd.classification_loss(model(inputs), batch["label"], model).backward()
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
