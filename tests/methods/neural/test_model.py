"""The tower, against transformers' CLIP and reference values."""

import copy
import json
import zipfile

import numpy as np
import pytest
import torch

import train_neural as script
from common import checkpoint
from common.backbones import CLIP
from common.errors import UserError
from common.methods.neural.data import smooth_resize
from common.methods.neural.model import Tower
from common.methods.neural.published import _read_config
from tests.helpers import vector
from tests.methods.neural.helpers import near, parse


@pytest.fixture(scope="module")
def hub_clip(tmp_path_factory):
    """A small CLIP with random weights, saved by transformers."""
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.CLIPVisionConfig(
        hidden_size=128, intermediate_size=200, num_hidden_layers=2, num_attention_heads=2
    )
    model = transformers.CLIPVisionModelWithProjection(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    folder = tmp_path_factory.mktemp("clip")
    model.save_pretrained(folder)
    return model, folder


def clip_tower(path, *flags):
    return Tower(parse("--preset", "paper", "--backbone", path, *flags))


@pytest.mark.slow
def test_clip_matches_transformers(hub_clip):
    model, folder = hub_clip
    images = torch.randn(2, 3, 224, 224)
    theirs = model(pixel_values=images, output_hidden_states=True)
    tower = clip_tower(folder, "--layers", "0", "--grid", 7)
    embedding, inner = tower.parts(images)
    torch.testing.assert_close(embedding, theirs.image_embeds, atol=1e-4, rtol=0)
    patches = theirs.hidden_states[1][:, 1:].transpose(1, 2).flatten(1)
    torch.testing.assert_close(inner, patches, atol=1e-4, rtol=0)
    torch.testing.assert_close(tower(images).norm(dim=1), torch.ones(2))
    with_gelu = clip_tower(folder, "--quick_gelu", 0).parts(images)[0]
    assert (with_gelu - embedding).abs().max() > 1e-3


@pytest.mark.slow
def test_clips_hub_name_is_its_folder_and_sets_the_size(hub_clip, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: hub_clip[1])
    args = parse("--backbone", "someone/clip", "--layers", "none")  # the demo has 48 pixels
    script.settle(args)
    assert Tower(args).fingerprint() == clip_tower(hub_clip[1]).fingerprint()
    assert args.image_size == 224
    with pytest.raises(UserError, match="cannot take this --image_size"):
        clip_tower("someone/clip", "--image_size", 64)


@pytest.mark.slow
def test_clip_files_in_openais_and_timms_layout(hub_clip, tmp_path):
    tower, images = clip_tower(hub_clip[1]), torch.randn(1, 3, 224, 224)
    net = tower.net
    state = {
        "conv1.weight": net.patch_embed.proj.weight,
        "class_embedding": net.cls_token[0, 0],
        "positional_embedding": net.pos_embed[0],
        "proj": net.head.weight.T,
    }
    for kind in ("weight", "bias"):
        modules = {"ln_pre.": net.norm_pre, "ln_post.": net.norm}
        for number, block in enumerate(net.blocks):
            parts = {"ln_1.": block.norm1, "ln_2.": block.norm2, "attn.in_proj_": block.attn.qkv}
            parts |= {"attn.out_proj.": block.attn.proj}
            parts |= {"mlp.c_fc.": block.mlp.fc1, "mlp.c_proj.": block.mlp.fc2}
            modules |= {f"transformer.resblocks.{number}.{k}": v for k, v in parts.items()}
        state |= {name + kind: getattr(module, kind) for name, module in modules.items()}
    state = {f"visual.{name}": value for name, value in state.items()}
    torch.save({**state, "logit_scale": torch.ones(())}, tmp_path / "openai.pt")
    checkpoint.save_safetensors(tmp_path / "timm.safetensors", net.state_dict())
    for name in ("openai.pt", "timm.safetensors"):
        assert torch.equal(clip_tower(tmp_path / name)(images), tower(images))
    torch.save({"weight": torch.ones(1)}, tmp_path / "other.pt")
    with pytest.raises(UserError, match="does not hold a CLIP ViT"):
        clip_tower(tmp_path / "other.pt")


@pytest.mark.parametrize(
    ("form", "tag", "quick"),
    [("clip", "laion2b", False), ("clip", "openai", True), ("clip_quickgelu", "dfn2b", True)],
)
def test_timms_config_file_tells_the_activation(tmp_path, form, tag, quick):
    config = {"architecture": f"vit_base_patch16_{form}_224", "pretrained_cfg": {"tag": tag}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert _read_config(tmp_path) == (None, quick)


@pytest.mark.slow
def test_the_default_tower_is_transformers_default_clip(tmp_path):
    transformers = pytest.importorskip("transformers")
    model = transformers.CLIPVisionModelWithProjection(transformers.CLIPVisionConfig()).eval()
    model.save_pretrained(tmp_path)
    tower, images = clip_tower(CLIP, "--pretrained", 0), torch.randn(1, 3, 224, 224)
    tower.load_state_dict(clip_tower(tmp_path).state_dict())
    expected = model(pixel_values=images).image_embeds.detach()
    torch.testing.assert_close(tower.parts(images)[0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["preprocess_256", "preprocess_425"])
@pytest.mark.slow
def test_preprocessing_reference(name, hub_clip):
    inputs, expected, tolerance = vector("neural", name)
    c, i, j = np.indices((3, inputs["size"], inputs["size"]))
    pixels = torch.tensor(
        smooth_resize(((7 * i + 13 * j + i * j + 50 * c) % 256).transpose(1, 2, 0), 224)
    )
    rows, columns = np.array(inputs["points_row_col"]).T
    tower = clip_tower(hub_clip[1])
    for gain, key in ((1, "rgb_at_points"), (1.05, "rgb_at_points_gain_1.05")):
        x = tower.normalise(gain * pixels).numpy()
        assert near(expected[key], tolerance) == x[:, rows, columns].T
    x = tower.normalise(pixels).double().numpy()
    assert near(expected["channel_mean"], tolerance) == x.mean((1, 2))
    assert near(expected["channel_std"], tolerance) == x.std((1, 2))


def test_the_fingerprint_follows_weights_and_pooling():
    tower = Tower(parse())
    same, regridded, changed = (copy.deepcopy(tower) for _ in range(3))
    regridded.grid += 1
    next(changed.parameters()).view(-1)[0] += 1e-3
    assert same.fingerprint() == tower.fingerprint()
    assert len({other.fingerprint() for other in (tower, regridded, changed)}) == 3


def test_an_unknown_layer_lists_the_known_ones():
    with pytest.raises(UserError, match=r"no layer9\. It has .*layer2"):
        Tower(parse("--layers", "layer9"))


@pytest.mark.parametrize(
    ("backbone", "layers", "expected"),
    [
        ("test_resnet", "auto", "layer1 layer2 layer3 layer4"),
        ("test_vit", "auto", "1 2 4 5"),
        ("test_vit", "all", "0 1 2 3 4 5"),
        ("pit_ti_224", "auto", ""),  # its stages give pairs of tensors
    ],
)
def test_layers_are_found_in_any_backbone(backbone, layers, expected):
    args = parse("--backbone", backbone, "--pretrained", 0, "--layers", layers)
    assert Tower(args).layers == expected.split()


def test_torchscript_is_refused_by_name(tmp_path):
    with zipfile.ZipFile(tmp_path / "ViT-B-32.pt", "w") as archive:
        for name in ("data.pkl", "code/__torch__.py", "constants.pkl"):
            archive.writestr(f"ViT-B-32/{name}", "")
    with pytest.raises(UserError, match=r"is a TorchScript archive.*state_dict"):
        clip_tower(tmp_path / "ViT-B-32.pt")


def test_a_failed_download_is_an_error(monkeypatch):
    def offline(*arguments, **options):
        raise ConnectionError("no network")

    monkeypatch.setattr("timm.create_model", offline)
    with pytest.raises(UserError, match=r"cannot load the pretrained weights .* no network"):
        clip_tower(CLIP)
