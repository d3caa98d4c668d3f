"""Published weight files and flag spellings."""

import math
import re

import numpy as np
import pytest
import torch
from torch import nn

import train_tagger as tagger
from common import checkpoint
from common.errors import UserError
from common.methods.tagger import published, weights
from tests.helpers import vector
from tests.methods.tagger.test_script import TAGS, flags


def filled(shape, k, scale):
    i = torch.arange(math.prod(shape), dtype=torch.float64)
    return (scale * torch.sin(k + 0.7 * i**2)).float().view(shape)


@pytest.mark.parametrize("xformers", [False, True])
def test_published_head_reference(xformers):
    inputs, expected, tolerance = vector("tagger", "ml_decoder_eval")
    state = {f"module.head.{k}": filled(**v, scale=0.5) for k, v in inputs["state_dict"].items()}
    if xformers:
        at = "module.head.decoder.layers.0.multihead_attn"
        for kind in ("weight", "bias"):
            state[f"{at}.proj.{kind}"] = state.pop(f"{at}.out_proj.{kind}")
            for name, part in zip("qkv", state.pop(f"{at}.in_proj_{kind}").chunk(3), strict=True):
                state[f"{at}.in_proj_container.{name}_proj.{kind}"] = part
    head = tagger.GroupHead(
        3, 5, flags("--num_of_groups 2 --decoder_embedding 16 --dropout 0.1"), (1, 1)
    ).eval()
    checkpoint.load_weights(nn.ModuleDict({"head": head}), published.translate(state), "vector")
    logits = head(filled(**inputs["features"]).flatten(2).transpose(1, 2))
    assert logits.detach().numpy() == pytest.approx(np.array(expected["logits"]), **tolerance)


def published_name(name):
    """Our key in ML-Danbooru's layout."""
    name = name.removeprefix("backbone.net.")
    name = re.sub(r"(layer2\.0\.conv1|layer[34]\.0\.conv2)\.", r"\1.0.", name)  # the strided ones
    name = name.replace("act.conv.", "act.depthwise_conv_bn.0.")
    name = name.replace("act.bn.", "act.depthwise_conv_bn.1.").replace(".bn.act.", ".2.")
    name = name.replace(".conv.", ".0.").replace(".bn.", ".1.").replace(".act.", ".relu.")
    return name.replace("head.", "head.fc.")


@pytest.mark.parametrize("frelu", [True, False])
def test_published_backbone_keys(frelu):
    own = tagger.Tagger(flags(f"--use_ml_decoder 0 --frelu {frelu}"), TAGS).state_dict()
    own = {name: torch.randn(value.shape) for name, value in own.items()}
    state = {published_name(name): value for name, value in own.items()}
    assert "body.layer3.0.conv2.0.1.weight" in state
    assert ("body.layer1.0.relu.depthwise_conv_bn.1.bias" in state) == frelu
    if not frelu:  # InPlaceABN
        own |= {k: v.abs() + 1e-5 for k, v in own.items() if k.endswith(".bn.weight")}
    torch.testing.assert_close(published.translate(state), own, rtol=0, atol=0)


def test_a_class_map_names_numbered_outputs_and_nothing_else(tmp_path):
    (names := tmp_path / "names.txt").write_text("b\na\n")

    def saved(tags):
        state = {"model": {"head.bias": torch.zeros(2)}, "args": {"model_name": ""}}
        checkpoint.save(tmp_path / "model.pt", {**state, "about": {"tags": tags}})
        return weights.Stored(tmp_path / "model.pt")

    assert saved(["0", "1"]).tags(names)[0] == ["b", "a"]
    with pytest.raises(UserError, match="--class_map"):
        saved(["a", "b"]).tags(names)


def test_a_published_caformer_is_refused_by_name():
    weight = torch.zeros(2, 2)
    with pytest.raises(UserError, match="holds a CAFormer"):
        published.translate({"encoder.stages.0.0.token_mixer.pwconv1.weight": weight})
    timm = {"stem.conv.weight": weight, "stages.0.blocks.0.token_mixer.pwconv1.weight": weight}
    assert len(published.translate(timm)) == 2


def test_published_flags_and_defaults():
    args = flags(
        "-j 3 --log-step 9 --save_step 8 --gradient_accumulation_steps 4 --xformers t"
        " --imgs_train x"
    )
    assert (args.workers, args.log_every, args.save_every) == (3, 3, 2)
    assert (args.batch_size, args.epochs, args.lr, args.ema, args.image_size) == (
        56,
        10,
        1e-4,
        0.997,
        448,
    )
    assert "--xformers has no effect" in args._flags.notes[0]
    assert flags("--num_classes 80").num_classes == 80
