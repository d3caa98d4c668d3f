"""Towers from Hugging Face models and from our own files."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
from timm.models._hub import save_for_hf

import train_neural as script
from common import backbones
from common.data.fingerprints import digest
from common.errors import UserError
from common.methods.neural.model import Tower
from tests import helpers
from tests.helpers import assert_same_run, column, newest
from tests.methods.neural import files
from tests.methods.neural.helpers import parse
from tests.stages import make_stage

VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 28}
MODELS = {  # the first becomes timm's ViT, and the others run in transformers
    "Dinov2": VIT | {"patch_size": 7},
    "DeiT": VIT | {"patch_size": 7, "intermediate_size": 32},
    "ResNet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "Swin": {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "window_size": 2},
}
STATS = {"image_mean": [0.25, 0.5, 0.75], "image_std": [0.5, 0.25, 0.125]}


def save_model(kind, folder):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{kind}Config")(**MODELS[kind])
    model = transformers.AutoModel.from_config(config).eval().requires_grad_(False)
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(STATS))
    return model


def tower_of(backbone, *flags):
    """Under the demo's preset: 48 pixels, and random weights for a timm name."""
    args = parse("--backbone", backbone, "--layers", 0, *flags)
    script.settle(args)
    return Tower(args)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "prefix"), [("Dinov2", 1), ("DeiT", 2)])
def test_a_vit_gives_its_own_tokens_at_the_nearest_size(tmp_path, kind, prefix):
    model = save_model(kind, tmp_path)
    args = parse("--backbone", tmp_path, "--layers", 0, "--grid", 7)
    script.settle(args)
    tower = Tower(args)
    assert args.image_size == 49
    assert tower.mean.flatten().tolist() == STATS["image_mean"]

    images = torch.randn(2, 3, 49, 49)
    theirs = model(images, output_hidden_states=True, interpolate_pos_encoding=True)
    embedding, inner = tower.parts(images)
    torch.testing.assert_close(embedding, theirs.last_hidden_state[:, 0], atol=1e-4, rtol=0)
    patches = theirs.hidden_states[1][:, prefix:].transpose(1, 2).flatten(1)
    torch.testing.assert_close(inner, patches, atol=1e-4, rtol=0)

    for flags, message in [
        (["--image_size", 48], "multiple of 7"),
        (["--layers", 2], r"no 2\. It has 0, 1$"),
        (["--quick_gelu", 0], "is for a file of CLIP weights"),
    ]:
        with pytest.raises(UserError, match=message):
            tower_of(tmp_path, *flags)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name"), [("ResNet", "encoder.stages.1"), ("Swin", "encoder.layers.1")]
)
def test_stages_go_by_number_or_by_name(tmp_path, kind, name):
    save_model(kind, tmp_path)
    images = torch.randn(1, 3, 48, 48)
    by_number, by_name = (tower_of(tmp_path, "--layers", layer) for layer in (1, name))
    assert by_number.width == 16 + 16 * 4 * 4
    assert torch.equal(by_number(images), by_name(images))


def test_a_timm_name_keeps_its_spec_and_its_size():
    name = "vit_tiny_patch16_224"
    tower = tower_of(name, "--image_size", 40)
    assert str(tower.spec) == str({"name": name, "options": {"img_size": 40}, "projects": False})


def test_a_folder_comes_before_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "resnet18").mkdir()
    assert parse("--backbone", "resnet18").backbone == str(tmp_path / "resnet18")
    args = parse("--backbone", "facebook/dinov2-small")
    assert (args.backbone, args.pretrained) == ("facebook/dinov2-small", True)


@pytest.mark.slow
def test_a_timm_folder_is_rebuilt_without_it_and_keeps_its_fingerprint(tmp_path):
    folder = tmp_path / "model"
    save_for_hf(timm.create_model("test_resnet"), folder, safe_serialization=True)
    args = parse("--backbone", f"local-dir:{folder}", "--pretrained", 1)
    tower = Tower(args)
    by_path = Tower(parse("--backbone", folder))
    torch.testing.assert_close(by_path.state_dict(), tower.state_dict())
    shutil.rmtree(folder)

    rebuilt = Tower(args, tower.spec)
    rebuilt.load_state_dict(tower.state_dict())
    spec = {"name": args.backbone, "options": {"img_size": 48}, "projects": False}
    weights = [value.numpy() for value in tower.state_dict().values()]
    assert rebuilt.fingerprint() == digest([spec, ["layer1"], 4, *weights])


@pytest.mark.slow
def test_patch_contrast_feeds_the_encoder_and_that_feeds_the_next(tmp_path):
    stage = make_stage("patch_contrast", tmp_path / "photos")
    source = tmp_path / "patch"
    helpers.run(stage.script, *stage.command(), "--stop_after", 1, "--out_dir", source)
    weights = newest(source)["model"]["backbone.net.blocks.0.mlp.fc1.weight"]
    export = tmp_path / "plain.pth"
    helpers.run(stage.script, "--mode", "export", "--checkpoint", source, "--output", export)
    assert torch.equal(tower_of(export).net.blocks[0].mlp.fc1.weight, weights)

    train, val = files.write_plain(tmp_path)
    flags = ["--preset", "tiny", "--solver", "ridge", "--layers", 0, "--backbone", source]
    helpers.run("train_neural.py", *train, *val, *flags, "--out_dir", tmp_path / "run")
    assert column(tmp_path / "run", "val/r")[-1] > 0.9
    net, spec = backbones.load_backbone(str(tmp_path / "run"), True, "--init")
    assert torch.equal(net.blocks[0].mlp.fc1.weight, weights)
    assert spec["mean"] == pytest.approx([0.485, 0.456, 0.406])


@pytest.mark.slow
def test_the_tagger_feeds_the_encoder(tmp_path):
    stage = make_stage("tagger", tmp_path / "photos")
    flags = ["--model_name", "test_resnet", "--stop_after", 1, "--out_dir", tmp_path / "run"]
    helpers.run(stage.script, *stage.command(), *flags)
    tower = Tower(parse("--backbone", tmp_path / "run"))
    weights = newest(tmp_path / "run")["model"]["backbone.net.conv1.0.weight"]
    assert torch.equal(tower.net.conv1[0].weight, weights)


OFFLINE = """
import sys
import numpy as np
import train_neural
from common.errors import UserError

for path in sys.argv[3:]:
    np.save(f"{path}.npy", train_neural.load(path).predict([sys.argv[1]]))
try:
    train_neural.load(sys.argv[2])
except UserError as error:
    print(error)
"""


def offline(tmp_path):
    return {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}


@pytest.mark.slow
def test_a_run_outlives_its_backbones_folder(tmp_path):
    """The size is the backbone's choice, and the same command still resumes."""
    source, folder = tmp_path / "source", tmp_path / "run"
    save_model("Dinov2", source)
    train, val = files.write_plain(tmp_path)
    flags = [*train, *val, "--preset", "tiny", "--epochs", 2, "--backbone", source, "--layers", 1]
    helpers.run("train_neural.py", *flags, "--out_dir", tmp_path / "whole")
    helpers.run("train_neural.py", *flags, "--out_dir", folder, "--stop_after", 1)
    export = tmp_path / "subj01.chkpt"
    helpers.run("train_neural.py", "--mode=export", "--checkpoint", folder, "--output", export)
    shutil.rmtree(source)

    flags += ["--out_dir", folder]
    refused = helpers.run("train_neural.py", *flags, "--image_size", 28, code=2)
    assert "--image_size was 49" in refused.stderr
    resumed = helpers.start("train_neural.py", *flags, env=offline(tmp_path))
    said = resumed.communicate()[0]
    assert resumed.returncode == 0, said
    assert_same_run(tmp_path / "whole", folder)
    assert newest(folder)["args"]["image_size"] == 49
    with pytest.raises(UserError, match="source: no such file"):
        script.load(export)


@pytest.mark.slow
def test_checkpoints_of_hub_models_load_offline(tmp_path):
    train, val = files.write_plain(tmp_path)
    image = tmp_path / "images/img0.png"
    names = {"microsoft/resnet-50": 1, "hf-hub:timm/resnet18.a1_in1k": "layer2"}
    folders = [tmp_path / "transformers", tmp_path / "timm"]
    for folder, (name, layer) in zip(folders, names.items(), strict=True):
        try:
            backbones.model_path(name.removeprefix("hf-hub:"), "--backbone")
        except UserError as error:
            pytest.skip(f"needs Hugging Face: {error}")
        flags = ["--backbone", name, "--layers", layer, "--image_size", 32, "--solver", "ridge"]
        helpers.run("train_neural.py", *train, *val, *flags, "--workers", 0, "--out_dir", folder)
    export = tmp_path / "subj01.chkpt"
    helpers.run("train_neural.py", "--mode=export", "--checkpoint", folders[1], "--output", export)

    command = [sys.executable, "-c", OFFLINE, image, export, *folders]
    said = subprocess.check_output(command, env=helpers.environment(**offline(tmp_path)), text=True)
    assert "resnet18.a1_in1k" in said
    for folder in folders:
        assert np.load(f"{folder}.npy") == pytest.approx(files.responses([0]), abs=0.3)
