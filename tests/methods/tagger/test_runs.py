"""The tagger through its command line."""

import ast
import csv
import json
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import train_tagger
from common.errors import UserError
from tests.helpers import (
    ROOT,
    assert_same_run,
    column,
    newest,
    read_rows,
    run,
    run_faulty,
    vector,
)
from tests.methods.tagger.conftest import COLOURS, SCRIPT, SMALL
from tests.methods.tagger.test_published import published_name


def predictions(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_it_learns_and_reports(trained):
    losses = column(trained, "loss")
    assert len(losses) >= 20 and np.mean(losses[-5:]) < np.mean(losses[:5])
    assert column(trained, "val/mAP")[-1] > column(trained, "val/mAP_prior")[-1]
    page = (trained / "report.html").read_text()
    assert "true: " in page and "&lt;b&gt;green" in page and "<b>green" not in page
    assert "'=blue_ish" in (trained / "per_tag.csv").read_text()
    assert "'=blue_ish" in (trained / "suspect_labels.csv").read_text()
    assert "the weakest first" in page and "training images" in page and "tresnet_tiny" in page
    assert re.search(r"val/mAP [\d.]+ \(.* to .*\), against [\d.]+ for random scores", page)
    assert "learned nothing" not in page
    first = read_rows(trained)[0]
    assert first["step"] == 0 and "val/mAP" in first


@pytest.mark.slow
def test_kill_and_exact_resume_with_dropout_buckets_and_accumulation(photos, tmp_path):
    flags = [*SMALL, "--imgs_train", photos, "--dropout", 0.1, "--arb", "auto", "--save_every", 2]
    flags += ["--gradient_accumulation_steps", 2, "--epochs", 6]
    run(SCRIPT, *flags, "--out_dir", tmp_path / "whole")
    fault = {"kill_after_pass": 15, "delay": 0.5}
    run_faulty(fault, SCRIPT, *flags, "--workers", 2, "--out_dir", tmp_path / "killed", code=-9)
    run(SCRIPT, *flags, "--out_dir", tmp_path / "killed", "--grad_checkpointing")
    assert_same_run(tmp_path / "whole", tmp_path / "killed")
    again = run(SCRIPT, "--mode", "eval", "--checkpoint", tmp_path / "whole").metrics
    assert again["val/mAP"] == pytest.approx(column(tmp_path / "whole", "val/mAP")[-1])


@pytest.mark.slow
def test_eval_repeats_the_last_score_and_takes_other_data(trained, photos, tmp_path):
    metrics = run(SCRIPT, "--mode", "eval", "--checkpoint", trained).metrics
    assert metrics["val/mAP"] == pytest.approx(column(trained, "val/mAP")[-1])
    (tmp_path / "val.csv").write_text("path,tags\n0.png,red\n1.png,unheard-of\n")
    flags = ["--imgs_val", photos, "--label_val", tmp_path / "val.csv", "--output", tmp_path]
    result = run(SCRIPT, "--mode", "eval", "--checkpoint", trained, *flags, "--allow_overlap")
    assert (result.metrics["val/images"], result.metrics["val/tags_scored"]) == (2, 1)
    assert "unheard-of" in result.stderr and "red,1," in (tmp_path / "per_tag.csv").read_text()


@pytest.mark.slow
def test_eval_lists_the_labels_that_were_flipped(photos, tmp_path):
    flags = ["--imgs_train", photos, "--epochs", 12, "--eval_every", 12, "--augment", "geometry"]
    run(SCRIPT, *SMALL, *flags, "--lr", 2e-3, "--out_dir", tmp_path / "run")
    folder = shutil.copytree(photos, tmp_path / "photos")
    (folder / "1.png").write_text("broken")  # which must not shift the later rows
    flipped = set()
    for number in (5, 20, 33, 47):
        tags = set(filter(None, (folder / f"{number}.txt").read_text().split(", "))) ^ {"red"}
        (folder / f"{number}.txt").write_text(", ".join(tags))
        flipped.add((str(folder / f"{number}.png"), "red", str(int("red" in tags))))
    assert {label for _, _, label in flipped} == {"0", "1"}

    command = [SCRIPT, "--mode", "eval", "--checkpoint", tmp_path / "run", "--imgs_val", folder]
    command += ["--allow_overlap"]
    run(*command, "--output", tmp_path / "a.csv")
    text = (table := tmp_path / "a.suspect_labels.csv").read_text()
    _, *rows = csv.reader(text.splitlines())
    assert len(rows) == 100 and {tuple(row[:3]) for row in rows[:4]} == flipped
    run(*command, "--output", tmp_path / "a.csv", "--nproc", 2)
    assert table.read_text() == text
    table.write_text(text + "checked up to here\n")
    assert table.name in run(*command, "--output", tmp_path / "a.csv", code=2).stderr


@pytest.mark.slow
def test_load_takes_any_form_of_image_and_checks_its_options(trained, photos, tmp_path, capsys):
    state = torch.get_rng_state()
    tagger, path = train_tagger.load(trained), photos / "1.png"
    pixels = np.array(Image.open(path))
    forms = [path, str(path), Image.open(path), pixels, torch.from_numpy(pixels).permute(2, 0, 1)]
    first, *others = tagger.predict(forms, threshold=0)
    assert others == [first] * 4 and sorted(first) == tagger.tags == sorted(COLOURS)
    options = {"threshold": 0, "spaces": True, "exclude_tags": ["RED"]}
    assert tagger.predict([path], **options)[0].keys() == {"<b>green</b>", "=blue ish"}
    assert tagger.predict([path], threshold=1) == [{}] and tagger.predict([]) == []
    with pytest.raises(UserError, match=r"nowhere\.png"):
        tagger.predict([path, tmp_path / "nowhere.png"])
    for bad in ({"threshold": 50}, {"threshold": 0.5, "per_tag": True}, {"exclude_tags": "red"}):
        with pytest.raises(UserError):
            tagger.predict([path], **bad)
    assert torch.equal(state, torch.get_rng_state()) and not capsys.readouterr().out


@pytest.fixture(scope="module")
def bucketed(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bucketed")
    run(SCRIPT, *SMALL, "--imgs_train", photos, "--arb", "auto", "--out_dir", folder)
    return folder


@pytest.mark.slow
def test_load_and_two_ranks_equal_the_mode_on_an_export_with_buckets(bucketed, photos, tmp_path):
    export = tmp_path / "m.safetensors"
    run(SCRIPT, "--mode", "export", "--checkpoint", bucketed, "--output", export)
    assert (tmp_path / "m.tags.txt").read_text().splitlines() == sorted(COLOURS)
    command = [SCRIPT, "--mode", "predict", "--checkpoint", export, "--input", photos, "--per_tag"]
    printed = run(*command, "--output", tmp_path).stdout
    assert run(*command, "--nproc", 2).stdout == printed
    rows = predictions(tmp_path / "tags.jsonl")
    assert [row["path"] for row in rows] == [str(photos / f"{n}.png") for n in range(48)]
    tagger = train_tagger.load(bucketed)
    images = [Image.open(row["path"]) for row in rows]
    assert tagger.predict(images, per_tag=True) == [row["tags"] for row in rows]
    assert any(row["tags"] for row in rows) and tagger.predict([]) == []


@pytest.mark.slow
def test_excluded_tags_keep_class_numbers_through_every_mode(photos, tmp_path):
    names = list(COLOURS)
    lines = ["path,tags"]
    for number in range(48):
        text = (photos / f"{number}.txt").read_text()
        numbers = [str(place) for place, name in enumerate(names) if name in text]
        lines.append(f"{number}.png,{';'.join(numbers)}")
    (labels := tmp_path / "labels.csv").write_text("\n".join(lines))
    (classes := tmp_path / "classes.txt").write_text("\n".join(names))
    (unwanted := tmp_path / "unwanted.txt").write_text("Red\nunheard_of\n")
    data = [*SMALL, "--imgs_train", photos, "--label_train", labels, "--label_val", labels]
    data += ["--class_map", classes, "--drop_untagged", "--epochs", 1, "--allow_overlap"]
    first = [*data, "--exclude_tags", unwanted, "--out_dir", folder := tmp_path / "run"]
    assert "match no tag: unheard_of" in run(SCRIPT, *first, "--stop_after", 1).stderr

    branch = [*data, "--ckpt", folder, "--stop_after", 1, "--out_dir", tmp_path / "branch"]
    assert "--model_path" in run(SCRIPT, *branch, "--exclude_tags", names[1], code=2).stderr
    run(SCRIPT, *branch)
    unwanted.unlink()
    classes.unlink()
    run(SCRIPT, "--resume", folder)
    flags = ["--checkpoint", folder, "--output", tmp_path, "--allow_overlap"]
    result = run(SCRIPT, "--mode", "eval", *flags)
    texts = [path.read_text() for path in photos.glob("*.txt")]
    assert result.metrics["val/images"] == sum(text not in ("", "red") for text in texts)
    for table in (folder / "per_tag.csv", tmp_path / "per_tag.csv"):
        _, *rows = csv.reader(table.read_text().splitlines())
        counts = [(row[0].lstrip("'"), int(row[1])) for row in rows]
        assert counts == [(name, sum(name in text for text in texts)) for name in names[1:]]
    flags = ["--input", photos / "1.png", "--threshold", 0, "--exclude_tags", "=BLUE ish"]
    printed = run(SCRIPT, "--mode", "predict", "--checkpoint", folder, *flags).stdout
    assert "green" in printed and "blue" not in printed


@pytest.mark.slow
def test_predict_never_overwrites_labels_unasked(trained, photos, tmp_path):
    for number in (2, 10):
        shutil.copy(photos / f"{number}.png", tmp_path)
    (labels := tmp_path / "2.txt").write_text("mine, Red")
    command = [SCRIPT, "--mode", "predict", "--checkpoint", trained, "--input", tmp_path]
    command += ["--threshold", 0]
    run(*command, "--output", labels, code=2)
    result = run(*command, "--sidecars", "--spaces", "--output", tmp_path / "tags.jsonl")
    rows = predictions(tmp_path / "tags.jsonl")
    assert [row["path"] for row in rows] == [str(tmp_path / "2.png"), str(tmp_path / "10.png")]
    assert list(rows[1]["tags"].values()) == sorted(rows[1]["tags"].values(), reverse=True)
    assert (tmp_path / "10.txt").read_text() == ", ".join(rows[1]["tags"]) + "\n"
    assert labels.read_text() == "mine, Red" and "=blue ish 0." in result.stdout
    (tmp_path / "10.txt").unlink()
    assert run(*command, "--sidecars").stdout.count("\n") == 1  # so a stopped job goes on
    run(*command, "--sidecars", "append")
    assert labels.read_text().startswith("mine, Red, ") and labels.read_text().count(",") == 3


@pytest.mark.slow
def test_predict_load_and_the_onnx_program_agree(bucketed, photos, tmp_path, monkeypatch, capsys):
    """With --arb, on photos of any shape: one lies on its side, and one is a large JPEG."""
    pytest.importorskip("onnxscript")
    folder, inputs, exported = bucketed, tmp_path / "inputs", tmp_path / "exported"
    run(SCRIPT, "--mode", "export", "--checkpoint", folder, "--output", exported)
    inputs.mkdir()
    exif = Image.Exif()
    for number, size in enumerate([(60, 40), (50, 50), (400, 30), (41, 97), (1500, 1000)]):
        exif[0x0112] = 1 if number else 6
        Image.open(photos / f"{number}.png").resize(size).save(inputs / f"{number}.jpg", exif=exif)
    flags = ["--input", inputs, "--output", tmp_path / "p.jsonl", "--threshold", 0]
    run(SCRIPT, "--mode", "predict", "--checkpoint", folder, *flags)

    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tagger.md").read_text(), re.DOTALL)
    program = next(block for block in blocks if "onnxruntime" in block).replace(">= least", ">= 0")
    tagger = train_tagger.load(exported, "cpu")
    monkeypatch.chdir(tmp_path)
    for row in predictions(tmp_path / "p.jsonl"):
        expected = pytest.approx(row["tags"], abs=2e-4)
        assert tagger.predict([row["path"], Image.open(row["path"])], 0) == [expected, expected]
        exec(program.replace("a.jpg", row["path"]), {})
        assert ast.literal_eval(capsys.readouterr().out) == expected

    # A backbone that ONNX cannot take leaves the old export whole.
    before = {path: path.read_bytes() for path in exported.iterdir()}
    line = "        logits = self.head(self.tokens(pixels))\n"
    branch = "        pixels = pixels if pixels.sum() > 0 else pixels + 0\n"
    edited = tmp_path / "branching.py"
    edited.write_text((ROOT / SCRIPT).read_text().replace(line, branch + line))
    result = run(edited, "--mode", "export", "--checkpoint", folder, "--output", exported, code=2)
    assert len(result.text.splitlines()) == 1 and "cannot be exported to ONNX" in result.text
    assert before == {path: path.read_bytes() for path in exported.iterdir()}


@pytest.mark.slow
def test_a_model_keeps_the_white_of_its_16_bit_images(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(32):
        tag, level = [("dim", 700), ("bright", 2800)][number % 2]
        (tmp_path / "photos" / tag).mkdir(parents=True, exist_ok=True)
        values = (level * rng.uniform(0.8, 1.3, (48, 48))).astype(np.uint16)
        Image.fromarray(values).save(tmp_path / "photos" / tag / f"{number}.png")
    flags = ["--imgs_train", tmp_path / "photos", "--augment", "none", "--out_dir", tmp_path / "r"]
    run(SCRIPT, *SMALL, *flags, "--epochs", 8, "--eval_every", 8)
    assert newest(tmp_path / "r")["args"]["white"] == [0, 4095]
    (tags,) = train_tagger.load(tmp_path / "r").predict([tmp_path / "photos/dim/0.png"])
    assert list(tags) == ["dim"]
    Image.fromarray(values * 16).save(tmp_path / "b.png")
    command = ["--mode", "predict", "--checkpoint", tmp_path / "r", "--input", tmp_path / "b.png"]
    assert "--white" in run(SCRIPT, *command, code=2).stderr
    assert "bright" in run(SCRIPT, *command, "--white", 65535).stdout


@pytest.mark.slow
def test_fine_tuning_takes_the_architecture_and_freezes_on_request(trained, photos, tmp_path):
    (tmp_path / "tags.txt").write_text("new\nred\n")
    flags = ["--imgs_train", photos, "--model_path", trained, "--class_map", tmp_path / "tags.txt"]
    flags += ["--freeze_backbone", "--batch_size", 8, "--workers", 0, "--out_dir", tmp_path]
    assert "knows 1 of the tags" in run(SCRIPT, *flags, "--stop_after", 2).stdout
    old, new = newest(trained), newest(tmp_path)["model"]
    old = old["ema" if old["about"]["weights"] == "ema" else "model"]
    assert all(torch.equal(new[name], old[name]) for name in new if name.startswith("backbone"))
    assert not torch.equal(new["head.decoder.embed.weight"], old["head.decoder.embed.weight"])


@pytest.mark.slow
def test_published_data_flags_and_checkpoint(photos, tmp_path):
    for number in range(24):
        (tmp_path / f"{number:04d}").mkdir()
        Image.open(photos / f"{number}.png").save(tmp_path / f"{number:04d}/{number}.webp")
    records = [[number, "png", [number % 2, 2]] for number in range(24)]
    files = {"train": records[:20], "val": records[20:], "class": {"0": "a", "1": "b", "2": "c"}}
    files["arb"] = {"tall": list(range(0, 20, 3)), "wide": [n for n in range(20) if n % 3]}
    for name, content in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    model = ["--model_name", "tresnet_tiny", "--use_ml_decoder", 0, "--image_size", 48, "-j", 0]
    flags = ["--imgs_train", tmp_path, "--imgs_val", tmp_path, "--arb", tmp_path / "arb.json"]
    flags += ["--label_train", tmp_path / "train.json", "--label_val", tmp_path / "val.json"]
    flags += [*model, "--batch_size", 4, "--epochs", 2, "--log_step", 1, "--ema_step", 2]
    run(SCRIPT, *flags, "--out_dir", tmp_path / "a", "--log_dir", tmp_path / "logs")
    assert "val/mAP" in next((tmp_path / "logs").glob("20*.log")).read_text()

    state = newest(tmp_path / "a")
    published = {
        key: {published_name(k): v for k, v in state[key].items()} for key in ("model", "ema")
    }
    torch.save(published, ckpt := tmp_path / "tresnet-2-6.ckpt")
    start = ["--ckpt", ckpt, "--class_map", tmp_path / "class.json"]
    run(SCRIPT, *flags, *start, "--start_epoch", 1, "--start_step", 2, "--out_dir", tmp_path / "b")
    assert column(tmp_path / "b", "lr") == column(tmp_path / "a", "lr")[8:]
    command = ["--mode", "predict", "--input", photos / "1.png", "--threshold", 0, *start, *model]
    assert "c 0." in run(SCRIPT, *command).stdout
    assert "does not fit" in run(SCRIPT, *command, "--frelu", "no", code=2).stderr


@pytest.mark.slow
def test_zero_shot_scores_a_tag_that_it_never_saw(photos, tmp_path):
    lines = [f"{tag} {' '.join(str(c / 255) for c in colour)}" for tag, colour in COLOURS.items()]
    (tmp_path / "seen.txt").write_text("\n".join(lines))
    (tmp_path / "new.txt").write_text("crimson 1 0 0\nred 1 0 0\nyellow 1 1 0\nblack 0 0 0\n")
    flags = ["--zsl", 1, "--word_vectors", tmp_path / "seen.txt", "--out_dir", tmp_path]
    run(SCRIPT, *SMALL, "--imgs_train", photos, *flags, "--epochs", 1)
    flags = [
        "--word_vectors",
        tmp_path / "new.txt",
        "--threshold",
        0,
        "--output",
        tmp_path / "p.jsonl",
    ]
    run(SCRIPT, "--mode", "predict", "--checkpoint", tmp_path, "--input", photos / "1.png", *flags)
    scores = predictions(tmp_path / "p.jsonl")[0]["tags"]
    assert len(scores) == 4 and scores["crimson"] == scores["red"] != scores["black"]


@pytest.mark.slow
def test_rate_scaling_reference_and_8_bit_adam(photos, tmp_path):
    pytest.importorskip("bitsandbytes")
    inputs, expected, _ = vector("tagger", "lr_scaling")
    # 28 x 4 ranks x 3 passes is the same update as 42 x 1 x 8.
    flags = ["--lr", inputs["lr"], "--batch_size", 42, "--gradient_accumulation_steps", 8]
    flags += ["--val_share", 0, "--epochs", 10, "--adam_8bit", "--out_dir", tmp_path]
    run(SCRIPT, *SMALL, "--imgs_train", photos, *flags, "--stop_after", 1)
    run(SCRIPT, "--resume", tmp_path, "--stop_after", 3)
    assert max(column(tmp_path, "lr")) == pytest.approx(expected["peak"])
    assert "torch.uint8" in str(newest(tmp_path)["optimizer"]["state"])


@pytest.mark.slow
def test_bad_files_are_named_up_to_a_share(photos, tmp_path):
    folder = shutil.copytree(photos, tmp_path / "photos")
    (folder / "1.png").write_bytes((folder / "1.png").read_bytes()[:200])
    (folder / "2.txt").unlink()
    command = [SCRIPT, *SMALL, "--imgs_train", folder, "--epochs", 1]
    result = run(*command)
    assert "1.png" in result.stderr and "2.txt" in result.stderr
    assert "--max_bad_share" in run(*command, "--max_bad_share", 0.01, code=2).stderr


@pytest.mark.slow
def test_the_demo_learns(tmp_path):
    assert "demo set" in run(SCRIPT, "--batch_size", 56, "--out_dir", tmp_path).stdout
    assert column(tmp_path, "val/mAP")[-1] >= 80


@pytest.mark.slow
def test_the_published_default_takes_real_steps(real_data, tmp_path):
    flags = ["--label_train", real_data / "coco_mini/train.csv", "--num_classes", 12547]
    flags += ["--preset", "paper"]
    flags += ["--batch_size", 1, "--stop_after", 2, "--log_every", 1, "--workers", 0]
    result = run(SCRIPT, *flags, "--val_share", 0.01, "--out_dir", tmp_path)
    assert "backbone 44,662,976, head 24,144,131" in result.stdout
    assert all(300 < loss < 500 for loss in column(tmp_path, "loss"))
    shutil.rmtree(tmp_path / "checkpoints")  # a gigabyte
