"""Tags from their names: with no checkpoint, as the start of a probe, and as word vectors."""

import json
import shutil
from argparse import Namespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import train_tagger
from common.data.label_files import with_spaces
from common.errors import UserError
from common.methods.tagger import weights
from common.words import ImageText
from tests.helpers import assert_same_run, column, newest, run, tiny_image_text
from tests.methods.tagger.conftest import COLOURS, SCRIPT
from tests.test_backbones import from_hub

SIGLIP = "google/siglip-base-patch16-224"
TAGS = [*COLOURS, "unseen"]


def started(names, multi_label=True):
    """A head after `start_from`, on images whose tags follow the first features."""
    torch.manual_seed(0)
    args = Namespace(dropout=0, peak_weight=1, multi_label=multi_label)
    head = train_tagger.NamedHead(names, torch.eye(32), args)
    tokens = torch.randn(256, 3, 32)
    tags = torch.rand(256, 8) < (20 * F.normalize(tokens[:, 0])[:, :8] - 3).sigmoid()
    head.start_from(head.pool(tokens), tags, tags.float().mean(0))
    return head, head(tokens).sigmoid().mean(0) - tags.float().mean(0)


@pytest.mark.parametrize(("first", "trust"), [(0, 0.8), (8, 0)], ids=["true", "meaningless"])
def test_names_count_as_far_as_they_predict_the_labels(first, trust):
    head, excess = started(25 * torch.eye(32)[first : first + 8])
    assert head.trust.item() == pytest.approx(trust, abs=0.1)
    assert excess.abs().max() < 0.02


@pytest.mark.parametrize("trained", [0, 6, 8])
def test_a_class_with_no_images_keeps_the_probability_of_its_name(trained):
    head, _ = started(5 * torch.eye(32)[:8], multi_label=False)
    head.weight.data[:trained].normal_(std=0.1)
    tokens = torch.randn(5, 3, 32)
    learned, by_name = head(tokens), (head.trust * head.match(tokens[:, 0])).softmax(1)
    found = head.eval()(tokens)
    torch.testing.assert_close(found.softmax(1)[:, trained:], by_name[:, trained:])
    torch.testing.assert_close(found[:, :trained], learned[:, :trained])


def test_word_vectors_are_a_file_unless_they_read_like_a_model():
    for name in (SIGLIP, "laion/CLIP-ViT-B-32-DataComp.XL-s13B-b90K"):
        assert weights.file_or_model(name) == name
    for name in ("vectors", "data/glove.6B.txt", "data/vectors.npy"):
        assert weights.file_or_model(name).startswith("/")


def test_a_resumed_run_keeps_the_vectors_that_a_model_gave(tmp_path):
    start = Namespace(chosen={"head.vectors": torch.rand(4, 2)})
    args = Namespace(mode="train", ckpt=None, resume_from="run", word_vectors=str(tmp_path))
    assert torch.equal(weights.word_vectors(start, TAGS, args), start.chosen["head.vectors"])


def test_only_the_probe_on_an_image_text_model_takes_names(tmp_path, monkeypatch):
    monkeypatch.setattr(train_tagger.backbones, "nearest_size", lambda name, flag, side: side)
    labels = Namespace(paths=range(99), has_one_each=lambda: False, counts=lambda: [9])

    def settled(kind, *flags, **inherited):
        config = {"model_type": kind, "vision_config": {"image_size": 384}}
        (tmp_path / "config.json").write_text(json.dumps(config))
        given = ["--preset", "small", "--model_name", tmp_path, "--imgs_train", tmp_path, *flags]
        args = train_tagger.parse_args([*map(str, given)])
        vars(args).update(global_batch=56, **inherited)
        train_tagger.settle(args, labels, None)
        return args.use_names, args.image_size

    assert settled("siglip") == (True, 384)
    assert settled("siglip", "--use_ml_decoder", 1) == settled("resnet") == (False, 224)
    assert settled("siglip", "--probe", 0, use_names=True) == (False, 224)
    with pytest.raises(UserError, match=r"--use_names: .* is no CLIP"):
        settled("resnet", "--use_names", 1)


@pytest.fixture(params=["clip", "siglip"])
def source(request, tmp_path):
    tiny_image_text(tmp_path / "model", request.param)
    (tmp_path / "tags.txt").write_text("\n".join(TAGS))
    return ["--model_name", tmp_path / "model", "--class_map", tmp_path / "tags.txt"]


def predicted(*flags, output):
    run(SCRIPT, "--mode", "predict", *flags, "--threshold", 0, "--output", output)
    return [json.loads(line) for line in output.read_text().splitlines()]


@pytest.mark.slow
def test_with_no_checkpoint_tags_follow_the_models_own_logits(source, photos, tmp_path):
    rows = predicted(*source, "--input", photos, output=tmp_path / "tags.jsonl")
    model = ImageText(str(source[1]), "--model_name")
    images = [Image.open(row["path"]).resize((32, 32), Image.Resampling.BILINEAR) for row in rows]
    embeddings = model.images(torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2))

    def logits(names):
        texts = model.texts([f"a photo of a {with_spaces(name)}." for name in names])
        return model.scale * embeddings @ texts.T

    wanted = (0.5 * (logits(TAGS) - logits(weights._ANYTHING).mean(1, True)) - 4).sigmoid()
    found = torch.tensor([[row["tags"][tag] for tag in TAGS] for row in rows])
    assert wanted.std() > 0.005
    torch.testing.assert_close(found, wanted, atol=2e-4, rtol=0)

    scored = run(SCRIPT, "--mode", "eval", *source, "--imgs_val", photos)
    assert scored.metrics["val/images"] == 48 and "warning" not in scored.stderr


@pytest.mark.slow
@pytest.mark.parametrize("source", ["clip"], indirect=True)
def test_a_run_starts_from_names_and_then_does_without_them(source, photos, tmp_path):
    command = [SCRIPT, *source, "--imgs_train", photos, "--epochs", 30, "--workers", 0]
    run(*command, "--out_dir", tmp_path / "whole")
    run(*command, "--out_dir", tmp_path / "run", "--stop_after", 2)
    saved = newest(tmp_path / "whole")
    assert saved["args"]["image_size"] == 32 and saved["about"]["fitted_on"]
    assert column(tmp_path / "whole", "val/mAP")[-1] > 90
    assert saved["model"]["head.weight"].flatten(1).any(1).tolist() == [True, True, True, False]

    (tmp_path / "more.txt").write_text("\n".join(["new", *TAGS]))
    tune = ["--model_path", tmp_path / "whole", "--class_map", tmp_path / "more.txt"]
    run(SCRIPT, *tune, "--imgs_train", photos, "--epochs", 1, "--out_dir", tmp_path / "tuned")
    tuned = newest(tmp_path / "tuned")["model"]
    assert torch.equal(tuned["head.names"][1:], saved["model"]["head.names"])
    assert tuned["head.names"][0].any() and tuned["head.trust"] == saved["model"]["head.trust"]

    plain = ["--model_path", tmp_path / "whole", "--use_names", 0, "--out_dir", tmp_path / "plain"]
    assert "afresh: head.weight" in run(SCRIPT, *plain, "--imgs_train", photos, "--epochs", 1).text
    assert newest(tmp_path / "plain")["model"]["head.bias"][:3].abs().max() < 1 / 50  # the shares

    shutil.rmtree(source[1])
    run(SCRIPT, "--resume", tmp_path / "run")
    assert_same_run(tmp_path / "whole", tmp_path / "run")
    export = tmp_path / "model.safetensors"
    run(SCRIPT, "--mode", "export", "--checkpoint", tmp_path / "run", "--output", export)
    first, second = (
        train_tagger.load(path).predict([photos / "0.png"], threshold=0)
        for path in (export, tmp_path / "run")
    )
    assert first == second and set(first[0]) == set(TAGS)


@pytest.mark.slow
def test_a_model_gives_the_word_vectors(photos, tmp_path):
    tiny_image_text(model := tmp_path / "model", "clip")
    flags = ["--preset", "tiny", "--imgs_train", photos, "--zsl", 1, "--word_vectors", model]
    run(SCRIPT, *flags, "--batch_size", 8, "--epochs", 1, "--out_dir", tmp_path / "run")
    given = ["--checkpoint", tmp_path / "run", "--input", photos / "0.png"]
    (own,) = predicted(*given, output=tmp_path / "own.jsonl")
    (tmp_path / "tags.txt").write_text("unseen\nred")
    given += ["--word_vectors", model]
    assert "--class_map" in run(SCRIPT, "--mode", "predict", *given, code=2).stderr
    (new,) = predicted(*given, "--class_map", tmp_path / "tags.txt", output=tmp_path / "new.jsonl")
    assert new["tags"].keys() == {"unseen", "red"}
    assert new["tags"]["red"] == pytest.approx(own["tags"]["red"], abs=2e-4)


@pytest.mark.slow
def test_siglip_tags_real_photos_with_no_labels(real_data, tmp_path):
    from_hub(SIGLIP)
    for name in ("000000000025.jpg", "000000000034.jpg"):
        shutil.copy(real_data / "coco_mini/train" / name, tmp_path)
    (tmp_path / "tags.txt").write_text("giraffe\nzebra\nfire_hydrant")
    flags = ["--model_name", SIGLIP, "--class_map", tmp_path / "tags.txt", "--input", tmp_path]
    run(SCRIPT, "--mode", "predict", *flags, "--sidecars")
    found = [path.read_text().strip() for path in sorted(tmp_path.glob("0*.txt"))]
    assert found == ["giraffe", "zebra"]
