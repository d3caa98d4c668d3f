"""The transformer's blocks, and CLIP's weights in them."""

import pytest
import torch

from common import checkpoint
from common.errors import UserError
from common.methods.mmvid.model import Transformer, _clip_blocks, load_clip_blocks


def test_pruning_and_checkpointing_change_nothing():
    blocks, x, mask = Transformer(16, 2, 2), torch.randn(2, 7, 16), torch.rand(7, 7) < 0.8
    for kind in (mask | torch.eye(7, dtype=bool), "causal"):
        torch.testing.assert_close(blocks(x, kind, slice(3, 4)), blocks(x, kind)[:, 3:4])
    plain = torch.autograd.grad(blocks(x, "causal").sum(), list(blocks.parameters()))
    blocks.use_checkpointing()
    lean = torch.autograd.grad(blocks(x, "causal").sum(), list(blocks.parameters()))
    torch.testing.assert_close(lean, plain)


def test_blocks_from_timms_clip(tmp_path):
    import timm

    sizes = {"embed_dim": 32, "depth": 2, "num_heads": 2, "act_layer": "quick_gelu"}
    clip = timm.create_model("vit_base_patch32_clip_224", **sizes)
    for parameter in clip.parameters():
        parameter.data.normal_(0, 0.2)
    blocks, x, path = Transformer(32, 2, 2), torch.randn(2, 5, 32), tmp_path / "clip.safetensors"
    checkpoint.save_safetensors(path, clip.state_dict())
    load_clip_blocks(blocks, "visual", str(path))
    torch.testing.assert_close(blocks(x, torch.ones(5, 5, dtype=bool)), clip.blocks(x))
    with pytest.raises(UserError, match="--depth"):
        load_clip_blocks(Transformer(32, 3, 2), "visual", str(path))
    openai = {f"visual.transformer.{key}": value for key, value in blocks.state_dict().items()}
    openai |= {f"transformer.{key}": -value for key, value in blocks.state_dict().items()}
    torch.testing.assert_close(_clip_blocks(openai, "visual"), dict(blocks.state_dict()))
    negated = {key: -value for key, value in _clip_blocks(openai, "text").items()}
    torch.testing.assert_close(negated, dict(blocks.state_dict()))


@pytest.mark.slow
def test_blocks_from_hugging_faces_clip():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 2}
    sizes["num_hidden_layers"] = 1
    clip = transformers.CLIPModel(transformers.CLIPConfig(text_config=sizes, vision_config=sizes))
    blocks, x = Transformer(32, 1, 2), torch.randn(2, 5, 32)
    for tower, model in {"visual": clip.vision_model, "text": clip.text_model}.items():
        blocks.load_state_dict(_clip_blocks(clip.state_dict(), tower))
        expected = model.encoder.layers[0](x, None)
        torch.testing.assert_close(blocks(x, torch.ones(5, 5, dtype=bool)), expected)
