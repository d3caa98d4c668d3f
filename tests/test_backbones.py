"""The backbone loader, beside transformers' and timm's own."""

import json
import shutil
import sys

import pytest
import torch
from PIL import Image

from common import backbones, checkpoint
from common.backbones import build_backbone, load_backbone, name_or_path
from common.errors import UserError
from common.methods.neural.model import Tower
from common.methods.tagger.model import Backbone
from tests.methods.neural.helpers import parse

pytestmark = pytest.mark.slow
FLAG = "--backbone"
VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT |= {"intermediate_size": 48, "image_size": 32, "patch_size": 8}
STATED = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]}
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
    (folder / "preprocessor_config.json").write_text(json.dumps(STATED))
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


def in_transformers(folder, kind, settings, processor, stated, pooled="pooler_output"):
    """Save a model and its processor, and give their path from an image to input and output."""
    transformers = pytest.importorskip("transformers")
    model = save_model(folder, kind, **settings)
    stated = {"image_processor_type": f"{processor}ImageProcessor", **stated}
    (folder / "preprocessor_config.json").write_text(json.dumps(stated))

    def run(image):
        process = transformers.AutoImageProcessor.from_pretrained(folder)
        x = process(image, do_resize=False, do_center_crop=False, return_tensors="pt").pixel_values
        found = (model.vision_model if kind == "SiglipModel" else model)(x)[pooled]
        return x, found[:, 0] if pooled == "last_hidden_state" else found.flatten(1)

    return run


def in_timm(folder, name, sizes, classes, is_projection=False):
    import timm
    from timm.models._hub import save_for_hf

    cfg = {"mean": STATED["image_mean"], "std": STATED["image_std"], "crop_pct": 1.0}
    cfg["input_size"] = (3, *[sizes.get("img_size", 32)] * 2)
    model = timm.create_model(name, num_classes=classes, pretrained_cfg_overlay=cfg, **sizes).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    save_for_hf(model, folder, model_args=sizes, safe_serialization=True)

    def run(image):
        x = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(image)[None]
        return x, model.forward_head(model.forward_features(x), pre_logits=not is_projection)

    return run


def in_open_clip(folder, name, sizes, classes, tower):
    """The same model as open_clip saves one of timm's: in a trunk, beside a text tower."""
    run = in_timm(folder, name, sizes, classes, is_projection=bool(classes))
    weights = checkpoint.load(folder / "model.safetensors")["model"]
    shutil.rmtree(folder)
    folder.mkdir()
    weights = {f"visual.trunk.{key}": value for key, value in weights.items()}
    torch.save(weights | {"logit_scale": torch.ones(())}, folder / "open_clip_pytorch_model.bin")
    stats = {"mean": STATED["image_mean"], "std": STATED["image_std"]}
    stated = {"model_cfg": {"embed_dim": 12, "vision_cfg": tower}, "preprocess_cfg": stats}
    (folder / "open_clip_config.json").write_text(json.dumps(stated))
    return run


EFFICIENT = {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128}
EFFICIENT |= {
    "num_block_repeats": [1, 1],
    "in_channels": [32, 16],
    "out_channels": [16, 24],
    "initializer_range": 0.2,
}
CENTRED = STATED | {"rescale_offset": True, "rescale_factor": 2 / 255, "include_top": False}
MOBILE = {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7, "num_attention_heads": 1}
SIGLIP = {
    "vision_config": VIT | {"patch_size": 14},
    "text_config": TEXT,
}  # as 384 pixels, with a rest
SIZES = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 1, "num_heads": 2}
OPEN_VIT = {"image_size": 32, "patch_size": 8, "width": 16, "layers": 1, "head_width": 8}
OPEN_SIGLIP = {"timm_model_name": "vit_base_patch16_siglip_224", "timm_model_kwargs": SIZES}
OPEN_SIGLIP |= {"image_size": 32, "timm_pool": "map", "timm_proj": "none"}
TOKEN = "last_hidden_state"  # ViT's and DeiT's classifiers skip their pooler
FAMILIES = {
    "vit": (in_transformers, "ViTModel", VIT, "ViT", STATED, TOKEN),
    "deit": (in_transformers, "DeiTModel", VIT, "DeiT", {}, TOKEN),
    "dinov2": (in_transformers, "Dinov2Model", VIT, "Bit", STATED | {"do_normalize": False}),
    "beit": (in_transformers, "BeitModel", VIT, "Beit", STATED),
    "siglip": (in_transformers, "SiglipModel", SIGLIP, "Siglip", {}),
    "clip": (in_transformers, "CLIPVisionModel", VIT, "CLIP", STATED),
    "clip with its projection": (
        *(in_transformers, "CLIPVisionModelWithProjection", VIT, "CLIP", STATED, "image_embeds"),
    ),
    "convnext": (in_transformers, "ConvNextModel", MODELS["ConvNextModel"][0], "ConvNext", STATED),
    "resnet": (in_transformers, "ResNetModel", STAGES, "ConvNext", STATED),
    "swin": (in_transformers, "SwinModel", MODELS["SwinModel"][0], "ViT", STATED),
    "efficientnet": (in_transformers, "EfficientNetModel", EFFICIENT, "EfficientNet", STATED),
    "centred": (in_transformers, "EfficientNetModel", EFFICIENT, "EfficientNet", CENTRED),
    "mobilevit, in BGR": (in_transformers, "MobileViTModel", MOBILE, "MobileViT", {}),
    "timm's convnext": (in_timm, "test_convnext", {}, 7),
    "timm's siglip": (in_timm, "vit_base_patch16_siglip_224", SIZES | {"patch_size": 14}, 0),
    "timm's clip": (in_timm, "vit_base_patch16_clip_224.laion2b", SIZES, 12, True),
    "timm's tuned clip": (in_timm, "vit_base_patch16_clip_224.laion2b_ft_in1k", SIZES, 7),
    "open_clip's vit": (in_open_clip, "vit_base_patch16_clip_224", SIZES, 12, OPEN_VIT),
    "open_clip's siglip": (in_open_clip, "vit_base_patch16_siglip_224", SIZES, 0, OPEN_SIGLIP),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_backbone_gives_the_input_and_the_pooled_output_of_its_library(family, tmp_path):
    save, *settings = FAMILIES[family]
    library = save(tmp_path, *settings)
    pixels = torch.randint(256, (32, 32, 3), dtype=torch.uint8)
    wanted_input, wanted = library(Image.fromarray(pixels.numpy()))

    args = parse("--backbone", tmp_path, "--layers", "none", "--image_size", 32)
    tower = Tower(args)
    x = tower.normalise(pixels.permute(2, 0, 1)[None])
    torch.testing.assert_close(x.flip(1) if "BGR" in family else x, wanted_input)
    stored = Tower(args, json.loads(json.dumps(tower.spec)))
    stored.load_state_dict(tower.state_dict())
    for each in (tower, stored):
        torch.testing.assert_close(each.parts(x)[0], wanted, rtol=1e-4, atol=1e-4)

    tagger = Backbone(str(tmp_path), [(32, 32)], True, False).eval()
    tagger.class_token = True
    assert tagger.statistics["std"] == pytest.approx(tower.std.flatten().tolist())
    first = tagger(x)[:, 0]
    if first.shape != wanted.shape:  # only the encoder keeps CLIP's projection
        first = tower.net.head(first)
    torch.testing.assert_close(first, wanted, rtol=1e-4, atol=1e-4)


def test_a_model_without_a_head_is_pooled_by_the_mean():
    with torch.device("meta"):
        net, _ = load_backbone("mobilenetv5_300m_enc", False, FLAG)
        features, pooled = backbones.features_and_pooled(net.eval(), torch.zeros(1, 3, 64, 64))
    assert pooled.shape == features.shape[:2]


def test_the_encoder_reads_openais_activation_and_a_lone_classifier_file(tmp_path):
    in_timm(tmp_path, "vit_base_patch16_clip_224.openai", SIZES, 12)
    flags = ["--layers", "none", "--image_size", 32]
    tower = Tower(parse("--backbone", tmp_path, *flags))
    assert type(Tower(parse(*flags), tower.spec).net.blocks[0].mlp.act).__name__ == "QuickGELU"
    assert tower.width == 12
    lone = Tower(parse("--backbone", tmp_path / "model.safetensors", *flags))  # its head has a bias
    assert lone.width == 16 and torch.equal(lone.std, tower.std)


def test_the_input_is_stated_in_either_file_and_never_guessed(tmp_path):
    save_model(tmp_path, "Dinov2Model", **VIT)
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(UserError, match=r"states no normalisation\. Copy preprocessor_config"):
        load_backbone(str(tmp_path), True, FLAG)
    stated = {"image_processor": {"image_mean": 0.5, "image_std": 0.25}}
    (tmp_path / "processor_config.json").write_text(json.dumps(stated))
    assert load_backbone(str(tmp_path), True, FLAG)[1]["std"] == [0.25]


@pytest.mark.parametrize("arriving", [0, 5000])
def test_a_revision_is_fetched_by_its_name_and_only_a_download_has_a_bar(
    tmp_path, monkeypatch, capsys, arriving
):
    def fetch(name, revision, tqdm_class, **_):
        with tqdm_class(unit="B", desc="Downloading", mininterval=0) as bar:
            for _ in tqdm_class(["config.json"], desc="Fetching"):
                bar.update(arriving)
        return {"owner/model": tmp_path}[name] / revision

    save_model(tmp_path / "refs/pr/1", "ResNetModel", **STAGES)
    monkeypatch.setattr("huggingface_hub.snapshot_download", fetch)
    monkeypatch.setattr("transformers.utils.logging._tqdm_active", True)
    capsys.readouterr()
    assert load_backbone("owner/model@refs/pr/1", True, FLAG)[1]["config"]["hidden_sizes"] == [
        8,
        16,
    ]
    said = capsys.readouterr().err
    assert "Downloading" in said and "Fetching" not in said if arriving else not said


def test_only_a_model_that_timm_lacks_needs_transformers(tmp_path, monkeypatch):
    save_model(tmp_path / "vit", "Dinov2Model", **VIT)
    save_model(tmp_path / "cnn", "ResNetModel", **STAGES)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert load_backbone(str(tmp_path / "vit"), True, FLAG)[0].embed_dim == 16
    with pytest.raises(UserError, match="pip install transformers"):
        load_backbone(str(tmp_path / "cnn"), True, FLAG)


def test_a_folder_that_timm_wrote_builds_again_without_it(tmp_path):
    import timm
    from timm.models._hub import save_for_hf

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
