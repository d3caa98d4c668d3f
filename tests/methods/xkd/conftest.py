import json

import pytest
import timm
import torch

import train_xkd as xkd
from common.methods.xkd.predict import write_backbones
from tests.methods.xkd.helpers import parse


@pytest.fixture(scope="session")
def export(tmp_path_factory):
    """Backbones whose size and spectrograms are not those of any preset."""
    folder = tmp_path_factory.mktemp("export")
    flags = ["--encoder", "16,2,2", "--n_mels", 16, "--spec_patch_spatial", 16, 8]
    write_backbones(xkd.XKD(parse(*flags)), folder, seen={})
    return folder


@pytest.fixture(scope="session")
def image_vit(tmp_path_factory):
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
