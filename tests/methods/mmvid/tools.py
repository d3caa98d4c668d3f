"""Small models and files for the tests of this folder."""

import json
import zlib
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

import train_mmvid as mmvid
from common.methods.mmvid.text import Tokenizer
from common.methods.mmvid.vqgan import VQGAN


def parse(flags=""):
    preset = [] if "--image_text_folder" in flags else ["--preset", "tiny"]
    return mmvid.parse_args([*preset, *flags.split()])


def build(args, vae=None, vocabulary=10):
    torch.manual_seed(0)
    text, vae = Tokenizer([]), (vae or small()).requires_grad_(False)
    text.size = vocabulary
    parts = SimpleNamespace(text=text, vae=vae, cvae=None, grid=args.image_size // vae.stride)
    kind = mmvid.CausalModel if args.ar else mmvid.MaskedModel
    model = kind(args, parts, mmvid.new_blocks(args))
    model.args = args  # for the loss
    return model


def losses(model, batch, skip_all_masked=True):
    x = mmvid.prepare(batch, model, training=True)
    return mmvid.training_loss(mmvid.loss_terms(model(x), x, model, skip_all_masked), model.args)


def formula(key, shape):
    """The weights that the reference values were computed with."""
    i = torch.arange(int(np.prod(shape)))
    values = ((31 * i * i + 17 * i + zlib.crc32(key.encode())) % 1009 - 504) / 5040
    return values.reshape(shape) + (len(shape) == 1 and key.endswith(".weight"))


def close(actual, expected, tolerance):
    expected = torch.tensor(expected, dtype=actual.dtype)
    torch.testing.assert_close(actual, expected, atol=tolerance["abs"], rtol=0)


def small(**changes):
    sizes = {"ch": 8, "ch_mult": (1, 2), "num_res_blocks": 1, "norm_groups": 4, "z_channels": 4}
    sizes |= {"embed_dim": 3, "n_embed": 16, "image_size": 8, "attn_resolutions": ()}
    return VQGAN(SimpleNamespace(**sizes | changes))


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def add_frames(folder, red, count=12):
    """Red tells the video and green the frame; blue is noise."""
    folder.mkdir(parents=True)
    for frame in range(count):
        pixels = np.random.default_rng([red, frame]).integers(256, size=(8, 8, 3), dtype=np.uint8)
        pixels[..., :2] = red, 20 * frame
        Image.fromarray(pixels).save(folder / f"{frame}.png")


def write_backbone(folder, name="test_resnet", seed=0):
    import timm

    torch.manual_seed(seed)
    folder.mkdir(exist_ok=True)
    model = timm.create_model(name)
    save_file(model.state_dict(), folder / "model.safetensors")
    config = {"architecture": name, "pretrained_cfg": model.pretrained_cfg}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
