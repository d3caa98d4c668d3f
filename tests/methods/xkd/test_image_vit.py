"""Backbones that start from an image ViT, beside that ViT."""

import pytest
import torch

import train_xkd as xkd
from common.backbones import load_backbone
from common.errors import UserError
from common.methods.xkd.model import patchify, start_from_image_vit
from tests.methods.xkd.helpers import parse

SMALL = ["--preset", "tiny", "--encoder", "16,2,2", "--head", 4, 4, 4]


def still_clip_and_image(spec, side, frames):
    pixels = torch.rand(2, 3, side, side)
    mean, std = (torch.tensor(spec[name]).view(3, 1, 1) for name in ("mean", "std"))
    return xkd.video_input(pixels[:, :, None].repeat(1, 1, frames, 1, 1)), (pixels - mean) / std


@torch.no_grad()
def test_both_students_embed_as_the_image_model_does(image_vit):
    vit, spec = load_backbone(image_vit, True, "")
    model = xkd.XKD(parse(*SMALL, "--image_vit", image_vit, "--spec_patch_spatial", 4, 8))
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
def test_the_blocks_do_without_their_biases_and_layer_scale(image_vit):
    vit, spec = load_backbone(image_vit, True, "")
    backbone = xkd.make_backbone("video", parse(*SMALL, "--vid_patch_temporal", 1))
    start_from_image_vit([backbone], image_vit)
    clip, image = still_clip_and_image(spec, 16, frames=4)
    tokens = backbone.encoder_norm(backbone.encoder(backbone.embed(clip)[:, :5]))  # one frame's
    torch.testing.assert_close(tokens, vit.forward_features(image), atol=0.02, rtol=0)


def test_the_size_that_it_needs_is_named(image_vit):
    backbone = xkd.make_backbone("audio", parse(*SMALL, "--encoder", "16,2,4"))
    with pytest.raises(UserError, match="needs --encoder 16,2,2"):
        start_from_image_vit([backbone], image_vit)
