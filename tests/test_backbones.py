"""The backbone loader, beside transformers' and timm's own."""

import json
import shutil
import sys

import pytest
import torch

from common import backbones
from common.backbones import build_backbone, load_backbone, name_or_path
from common.errors import UserError

pytestmark = pytest.mark.slow
FLAG = "--backbone"
VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT |= {"intermediate_size": 48, "image_size": 32, "patch_size": 8}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
TEXT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
MODELS = {  # transformers' class: its settings, and its tokens before the first patch
    "Dinov2Model": (VIT, 1),
    "Dinov2ForImageClassification": (VIT, 1),
    "Dinov2WithRegistersModel": (VIT | {"num_register_tokens": 3}, 4),
    "ViTModel": (VIT | {"qkv_bias": False}, 1),
    "ViTForImageClassification": (VIT, 1),
    "DeiTForImageClassification": (VIT, 2),
    "CLIPModel": ({"vision_config": VIT, "text_config": TEXT}, 1),
    "SiglipModel": ({"vision_config": VIT, "text_config": TEXT}, 0),
    "SwinModel": ({"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "window_size": 2}, 0),
    "ResNetForImageClassification": (STAGES | {"embedding_size": 8}, 0),
    "ConvNextModel": (STAGES | {"num_stages": 2}, 0),
}


def save_model(folder, kind, **settings):
    """A small model with every weight random, as transformers saves it."""
    model_class = getattr(pytest.importorskip("transformers"), kind)
    model = model_class(model_class.config_class(**settings)).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    stated = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]}
    (folder / "preprocessor_config.json").write_text(json.dumps(stated))
    return model


def from_hub(name, **options):
    try:
        return load_backbone(name, True, FLAG, **options)
    except UserError as error:
        if "cannot be fetched" not in str(error):
            raise
        pytest.skip(f"needs {name} from Hugging Face")


def tokens_of(model, images):
    tower = getattr(model, "vision_model", model.base_model)
    resizes = tower.config.model_type.startswith(("vit", "deit", "clip", "siglip"))
    return tower(images, **({"interpolate_pos_encoding": True} if resizes else {}))[0]


@pytest.mark.parametrize("side", [16, 48])
@pytest.mark.parametrize("kind", MODELS)
def test_a_folder_gives_the_tokens_of_transformers_and_builds_again(kind, side, tmp_path):
    settings, prefix = MODELS[kind]
    theirs = save_model(tmp_path / "model", kind, **settings)
    net, spec = load_backbone(str(tmp_path / "model"), True, FLAG, img_size=side)
    images = torch.randn(2, 3, side, side)
    tokens = net.eval().forward_features(images)
    torch.testing.assert_close(tokens, tokens_of(theirs, images), rtol=1e-4, atol=1e-4)
    assert net.num_prefix_tokens == prefix and net(images).shape == (2, 16)
    assert (spec["mean"], spec["std"]) == ([0.1, 0.2, 0.3], [0.4, 0.5, 0.6])

    shutil.rmtree(tmp_path / "model")
    again = build_backbone(json.loads(json.dumps(spec)), FLAG).eval()
    again.load_state_dict(net.state_dict())
    assert torch.equal(again.forward_features(images), tokens)


def test_a_masked_autoencoder_sees_every_patch_in_order(tmp_path):
    decoder = {"decoder_hidden_size": 16, "decoder_num_hidden_layers": 1}
    theirs = save_model(tmp_path, "ViTMAEForPreTraining", **VIT, **decoder, mask_ratio=0.0)
    images = torch.randn(1, 3, 32, 32)
    expected = theirs.vit(images, noise=torch.arange(16.0)[None])[0]
    net, _ = load_backbone(str(tmp_path), True, FLAG)
    torch.testing.assert_close(net.forward_features(images), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["Dinov2Model", "ViTModel"])
def test_a_plain_state_dict_in_half_precision(kind, tmp_path):
    theirs = save_model(tmp_path, kind, **VIT)
    (tmp_path / "model.safetensors").unlink()
    torch.save(theirs.half().state_dict(), tmp_path / "pytorch_model.bin")
    net, _ = load_backbone(str(tmp_path), True, FLAG)
    images = torch.randn(1, 3, 32, 32)
    expected = tokens_of(theirs.float(), images)
    torch.testing.assert_close(net.forward_features(images), expected, rtol=1e-4, atol=1e-4)


def test_the_input_is_what_the_processor_states(tmp_path):
    save_model(tmp_path, "Dinov2Model", **VIT)
    path = tmp_path / "preprocessor_config.json"
    for stated in ({"do_flip_channel_order": True}, {"rescale_factor": 2 / 255}):
        path.write_text(json.dumps(stated))
        with pytest.raises(UserError, match="other input than RGB"):
            load_backbone(str(tmp_path), False, FLAG)
    path.write_text('{"do_normalize": false, "image_mean": [0.5, 0.5, 0.5]}')
    assert load_backbone(str(tmp_path), False, FLAG)[1]["mean"] == [0]
    path.unlink()
    stated = {"image_processor": {"image_mean": 0.5, "image_std": 0.25}}
    (tmp_path / "processor_config.json").write_text(json.dumps(stated))
    assert load_backbone(str(tmp_path), False, FLAG)[1]["std"] == [0.25]


def test_only_a_model_that_timm_lacks_needs_transformers(tmp_path, monkeypatch):
    save_model(tmp_path / "vit", "Dinov2Model", **VIT)
    save_model(tmp_path / "cnn", "ResNetModel", **STAGES)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert load_backbone(str(tmp_path / "vit"), True, FLAG)[0].embed_dim == 16
    with pytest.raises(UserError, match="pip install transformers"):
        load_backbone(str(tmp_path / "cnn"), True, FLAG)


def test_a_folder_that_timm_wrote_builds_again_without_it(tmp_path):
    import timm
    from timm.models.hub import save_for_hf

    theirs = timm.create_model("test_vit", depth=1, num_classes=7).eval()
    save_for_hf(theirs, tmp_path / "model", model_args={"depth": 1}, safe_serialization=True)
    images = torch.randn(1, 3, 160, 160)
    loaded = [load_backbone(f"{s}{tmp_path}/model", True, FLAG) for s in ("", "local-dir:")]
    shutil.rmtree(tmp_path / "model")
    for net, spec in loaded:
        again = build_backbone(spec, FLAG).eval()
        again.load_state_dict(net.state_dict())
        assert torch.equal(again(images), theirs(images))


@pytest.mark.parametrize("kind, settings", [("Dinov2Model", VIT), ("ResNetModel", STAGES)])
def test_missing_weights_are_never_left_random(kind, settings, tmp_path):
    from safetensors.torch import load_file, save_file

    save_model(tmp_path, kind, **settings)
    path = tmp_path / "model.safetensors"
    save_file(dict(list(load_file(path).items())[1:]), path, {"format": "pt"})
    with pytest.raises(UserError, match=r"missing|lacks"):
        load_backbone(str(tmp_path), True, FLAG)
    path.write_bytes(b"half a download")
    with pytest.raises(UserError, match=str(tmp_path)):
        load_backbone(str(tmp_path), True, FLAG)
    path.unlink()
    with pytest.raises(UserError, match=f"{FLAG}.*{tmp_path}"):
        load_backbone(str(tmp_path), True, FLAG)


def test_what_is_no_backbone_is_refused_by_name(tmp_path):
    save_model(tmp_path / "text", "BertModel", **TEXT, vocab_size=9)
    save_model(tmp_path / "vit", "Dinov2Model", **VIT)
    save_model(tmp_path / "mae", "ViTMAEModel", **VIT, layer_norm_eps=1e-5)
    save_model(tmp_path / "packed", "Siglip2VisionModel", **VIT)
    torch.save({"weight": torch.zeros(1)}, tmp_path / "other.pt")
    (tmp_path / "empty").mkdir()
    (tmp_path / "list").mkdir()
    (tmp_path / "list/config.json").write_text("[]")
    messages = {
        "text": "holds a bert, no image backbone",
        "vit": "--image_size 30 must be a multiple of 8",
        "mae": "holds an MAE whose layers",
        "packed": "takes no plain images",
        "other.pt": "other.pt is no run or export",
        "empty": "empty holds no checkpoint",
        "list": "list/config.json",
        "absent": "absent: no such file or folder",
    }
    for name, message in messages.items():
        with pytest.raises(UserError, match=message):
            load_backbone(str(tmp_path / name), True, FLAG, img_size=30)


def test_a_name_stays_and_a_path_becomes_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("runs/first", "mine", "resnet18"):
        (tmp_path / folder).mkdir(parents=True)
    for name in ("resnet18", "resnet18.a1_in1k", "facebook/dinov2-small", "hf-hub:timm/x"):
        assert name_or_path(name) == name
    for path in ("runs/first", "mine", "./resnet18", "a/b/c", "gone.safetensors", "gone/"):
        assert name_or_path(path) == str(tmp_path / path)


@pytest.mark.parametrize("name", ["facebook/dinov2-small", "microsoft/resnet-50"])
def test_a_published_model_gives_the_tokens_of_transformers(name):
    transformers = pytest.importorskip("transformers")
    net, spec = from_hub(name, img_size=56)
    theirs = transformers.AutoModel.from_pretrained(backbones.model_path(name, FLAG))
    images = torch.randn(1, 3, 56, 56)
    torch.testing.assert_close(net.eval().forward_features(images), tokens_of(theirs, images))
    assert spec["mean"] == [0.485, 0.456, 0.406]


def test_timm_on_the_hub_is_timm():
    net, spec = from_hub("timm/resnet18.a1_in1k")
    theirs, _ = load_backbone("resnet18.a1_in1k", True, FLAG)
    torch.testing.assert_close(net.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert spec["name"] == "resnet18"
