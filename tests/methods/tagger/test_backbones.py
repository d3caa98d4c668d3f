"""--model_name as a Hugging Face name or folder, or as one of our own runs."""

import json
import shutil

import pytest
import torch

import train_tagger
from common import checkpoint
from tests.helpers import newest, run
from tests.stages import make_stage

SCRIPT = "train_tagger.py"
VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    return make_stage("tagger", tmp_path_factory.mktemp("data"))


def small(stage):
    data = ["--imgs_train", stage.data / "train", "--imgs_val", stage.data / "val"]
    return ["--preset", "tiny", *data, "--batch_size", 4, "--epochs", 1, "--log_every", 1]


def save_tiny(kind, folder):
    transformers = pytest.importorskip("transformers")
    if kind == "dinov2":  # which becomes timm's
        config = transformers.Dinov2Config(**VIT, patch_size=14)
    else:  # which runs in transformers, and has a pooler
        config = transformers.CLIPVisionConfig(**VIT, patch_size=14, intermediate_size=32)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    stats = {"image_mean": [0.25, 0.5, 0.75], "image_std": [0.125] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(stats))
    return folder


@pytest.mark.slow
def test_a_model_of_transformers_trains_on_two_ranks_and_needs_its_folder_no_more(stage, tmp_path):
    source, folder = save_tiny("clip", tmp_path / "source"), tmp_path / "run"
    flags = ["--model_name", source, "--arb", "auto", "--grad_checkpointing", "--nproc", 2]
    run(SCRIPT, *small(stage), *flags, "--stop_after", 2, "--out_dir", folder)
    saved = newest(folder)
    assert saved["args"]["image_size"] == 42 and saved["args"]["pretrained"]
    shutil.rmtree(source)
    model = train_tagger.load(folder).model
    torch.testing.assert_close(model.state_dict(), saved["model"])
    assert model.mean.flatten().tolist() == [0.25, 0.5, 0.75]


@pytest.mark.slow
def test_a_source_may_move_or_go_and_the_size_may_change(stage, tmp_path):
    save_tiny("dinov2", tmp_path / "models/dino")
    command = [SCRIPT, *small(stage), "--model_name", "models/dino", "--out_dir", "run"]
    run(*command, "--stop_after", 1, cwd=tmp_path)
    (tmp_path / "models").rename(tmp_path / "moved")
    assert "after step 1" in run(*command, "--stop_after", 2, cwd=tmp_path).stdout

    export = ["--mode", "export", "--checkpoint", "run", "--output", "model.safetensors"]
    result = run(SCRIPT, *export, "--model_name", "moved/dino", cwd=tmp_path)
    assert "--model_name has no effect" in result.stderr
    with torch.inference_mode():
        before = train_tagger.load(tmp_path / "model.safetensors").model
    assert before.mean.flatten().tolist() == [0.25, 0.5, 0.75]

    tune = ["--model_path", "run", "--image_size", 60, "--freeze_backbone", "--out_dir", "tuned"]
    text = run(SCRIPT, *small(stage), *tune, "--stop_after", 1, cwd=tmp_path).text
    assert "afresh" not in text and "multiple of 14" in text
    table = newest(tmp_path / "tuned")["model"]["backbone.net.pos_embed"]
    assert table.shape[1] == 1 + 4 * 4
    assert torch.equal(table[0, 0], before.backbone.net.pos_embed[0, 0])


@pytest.mark.slow
def test_a_patch_contrast_run_feeds_the_tagger(stage, tmp_path):
    patches = make_stage("patch_contrast", tmp_path / "data")
    run(patches.script, *patches.command(), "--out_dir", tmp_path / "first", "--stop_after", 1)
    export = ["--mode", "export", "--checkpoint", tmp_path / "first", "--output", tmp_path / "out"]
    run(patches.script, *export)
    flags = ["--model_name", tmp_path / "first", "--freeze_backbone", "--out_dir", tmp_path / "run"]
    run(SCRIPT, *small(stage), *flags)
    source = checkpoint.load(tmp_path / "out/backbone.safetensors")["model"]
    name = "blocks.0.attn.qkv.weight"
    assert torch.equal(newest(tmp_path / "run")["model"][f"backbone.net.{name}"], source[name])
