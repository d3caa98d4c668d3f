"""Backbones that start from an image ViT, beside that ViT."""

import json

import pytest
import timm
import torch

import train_xkd as xkd
from common.backbones import load_backbone
from common.errors import UserError
from common.methods.xkd.model import patchify, start_from_image_vit
from tests.methods.xkd.helpers import parse

SMALL = ["--preset", "tiny", "--encoder", "16,2,2", "--head", 4, 4, 4]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A ViT as timm publishes it, with every bias, LayerScale, and a normalisation of its own."""
    torch.manual_seed(0)
    sizes = {"img_size": 16, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}
    sizes |= {"init_values": 1.0, "num_classes": 0}
    vit = timm.create_model("vit_base_patch16_224", **sizes)
    weights = {name: x + 0.2 * torch.randn_like(x) for name, x in vit.state_dict().items()}
    folder = tmp_path_factory.mktemp("vit")
    torch.save(weights, folder / "pytorch_model.bin")
    config = {"architecture": "vit_base_patch16_224", "model_args": sizes, "num_classes": 0}
    config["pretrained_cfg"] = {"mean": [0.5, 0.4, 0.3], "std": [0.5, 0.6, 0.7]}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def still_clip_and_image(spec, side, frames):
    pixels = torch.rand(2, 3, side, side)
    mean, std = (torch.tensor(spec[name]).view(3, 1, 1) for name in ("mean", "std"))
    return xkd.video_input(pixels[:, :, None].repeat(1, 1, frames, 1, 1)), (pixels - mean) / std


@torch.no_grad()
def test_both_students_embed_as_the_image_model_does(folder):
    vit, spec = load_backbone(folder, True, "")
    model = xkd.XKD(parse(*SMALL, "--image_vit", folder, "--spec_patch_spatial", 4, 8))
    xkd.start(model.students, model.args)
    video, audio = model.students["video"].backbone, model.students["audio"].backbone

    clip, image = still_clip_and_image(spec, 16, frames=4)
    expected = vit.patch_embed(image) + vit.pos_embed[:, 1:]
    torch.testing.assert_close(video.embed(clip)[:, 1:], expected.repeat(1, 2, 1))

    spectrogram = torch.randn(2, 1, 8, 16)
    grey = spectrogram.repeat_interleave(2, dim=2).expand(-1, 3, -1, -1)  # patches of 8 x 8
    patches = audio.patch_embed.proj(patchify(spectrogram, audio.patch))
    torch.testing.assert_close(patches, vit.patch_embed(grey))


@torch.no_grad()
def test_the_blocks_do_without_their_biases_and_layer_scale(folder):
    vit, spec = load_backbone(folder, True, "")
    backbone = xkd.make_backbone("video", parse(*SMALL, "--vid_patch_temporal", 1))
    start_from_image_vit([backbone], folder)
    clip, image = still_clip_and_image(spec, 16, frames=4)
    tokens = backbone.encoder_norm(backbone.encoder(backbone.embed(clip)[:, :5]))  # one frame's
    torch.testing.assert_close(tokens, vit.forward_features(image), atol=0.02, rtol=0)


def test_the_size_that_it_needs_is_named(folder):
    backbone = xkd.make_backbone("audio", parse(*SMALL, "--encoder", "16,2,4"))
    with pytest.raises(UserError, match="needs --encoder 16,2,2"):
        start_from_image_vit([backbone], folder)


@pytest.mark.slow
@torch.no_grad()
def test_a_still_clip_has_the_patch_embeddings_of_googles_vit():
    transformers = pytest.importorskip("transformers")
    name = "google/vit-base-patch16-224"
    try:
        theirs = transformers.ViTModel.from_pretrained(name, add_pooling_layer=False)
    except OSError as error:
        pytest.skip(f"needs {name}: {error}")
    flags = ["--preset", "paper", "--crop_size", 224, "--spatial_ratio", 2]
    backbone = xkd.make_backbone("video", parse(*flags))
    start_from_image_vit([backbone], name)
    clip, image = still_clip_and_image({"mean": [0.5] * 3, "std": [0.5] * 3}, 224, frames=32)
    tokens, expected = backbone.embed(clip), theirs.embeddings(image)
    torch.testing.assert_close(tokens[:, 1:], expected[:, 1:].repeat(1, 8, 1), atol=1e-4, rtol=0)
    ours = backbone.encoder_norm(backbone.encoder(tokens[:1, :197]))
    assert torch.cosine_similarity(ours, theirs(image[:1]).last_hidden_state, dim=2).mean() > 0.999
