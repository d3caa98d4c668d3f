"""The tagger's parts against reference values and plain versions."""

import math
import re

import numpy as np
import pytest
import torch
import torchvision.transforms.functional as TF
from PIL import Image
from torch import nn

import train_tagger as tagger
from common import checkpoint
from common.errors import UserError
from common.methods.tagger import published as ml_danbooru
from common.methods.tagger.model import Backbone, FReLU
from common.optim import adamw
from tests.helpers import vector

TAGS = list("abcde")


def flags(text=""):
    return tagger.parse_args(text.split())


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def loss_and_grad(inputs):
    logits = torch.tensor(inputs["logits"], requires_grad=True)
    settings = inputs["gamma_neg"], inputs["gamma_pos"], inputs["clip"]
    loss = tagger.asymmetric_loss(logits, torch.tensor(inputs["targets"]).bool(), *settings)
    loss.backward()
    return loss.item(), logits.grad.numpy()


@pytest.mark.parametrize("case", ["asl_default", "asl_gamma_pos", "asl_is_bce"])
def test_loss_reference(case):
    inputs, expected, tolerance = vector("tagger", case)
    loss, grad = loss_and_grad(inputs)
    assert loss == pytest.approx(expected["loss"], **tolerance)
    assert grad == pytest.approx(np.array(expected["grad"]), **tolerance)


def test_a_badly_wrong_positive_keeps_its_gradient():
    inputs, expected, _ = vector("tagger", "asl_extreme")
    loss, grad = loss_and_grad(inputs)
    assert loss == pytest.approx(expected["loss"] + math.log(inputs["eps"]) + 20, abs=1e-4)
    assert grad[0] == pytest.approx([-1, *expected["grad"][0][1:]], abs=1e-6)


def test_group_shapes():
    inputs, expected, _ = vector("tagger", "group_shapes")
    assert [list(tagger.group_shape(*pair)) for pair in inputs["pairs"]] == expected["G_K"]
    assert tagger.group_shape(2001, 2000) == (2000, 2)


def test_group_read_out_reference():
    inputs, expected, _ = vector("tagger", "group_fc")
    head = tagger.GroupHead(3, 5, (2, 3), flags())
    head.weight.data = torch.tensor(inputs["duplicate_pooling"])
    head.bias.data = torch.tensor(inputs["duplicate_pooling_bias"])
    assert head.read_out(torch.tensor(inputs["h"])).tolist() == expected["logits"]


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
    head = tagger.GroupHead(3, 5, (2, 3), flags("--decoder_embedding 16 --dropout 0.1")).eval()
    checkpoint.load_weights(nn.ModuleDict({"head": head}), ml_danbooru._translate(state), "vector")
    logits = head(filled(**inputs["features"]).flatten(2).transpose(1, 2))
    assert logits.detach().numpy() == pytest.approx(np.array(expected["logits"]), **tolerance)


def test_decay_groups_reference():
    expected = vector("tagger", "decay_groups")[1]
    head = nn.ModuleDict({"head": tagger.GroupHead(3, 5, (2, 3), flags())})
    names = {parameter: name for name, parameter in head.named_parameters()}
    decayed, exempt = adamw(head, 1, 1).param_groups
    wanted = ml_danbooru._translate({f"head.{name}": torch.ones(1) for name in expected["decayed"]})
    assert {names[parameter] for parameter in decayed["params"]} == set(wanted)
    assert (len(exempt["params"]), exempt["weight_decay"]) == (expected["undecayed_count"], 0)


def test_decoder_layers_are_separate_and_queries_learn_on_request():
    head = tagger.GroupHead(3, 5, (2, 3), flags("--num_layers_decoder 2 --learn_query yes"))
    first, second = head.decoder.layers
    assert not torch.equal(first.linear1.weight, second.linear1.weight)
    head(torch.randn(2, 4, 3)).square().sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in (head.queries, first.linear1.weight))


def test_frelu_reference():
    inputs, expected, tolerance = vector("tagger", "frelu_eval")
    layer = FReLU(1).eval()
    layer.conv.weight.data[0, 0] = torch.tensor(inputs["kernel"])
    for name in ("running_mean", "running_var", "weight", "bias"):
        getattr(layer.bn, name).data.fill_(inputs["bn"][name])
    x = torch.tensor(inputs["x"])[None, None]
    assert layer(x)[0, 0].detach().numpy() == pytest.approx(np.array(expected["y"]), **tolerance)
    assert torch.equal(FReLU(1, as_relu=True)(x), x.relu())


@pytest.mark.parametrize(
    ("name", "plain", "frelu"),
    [
        ("m", 29_340_032, 29_643_456),
        ("d", 34_071_168, 34_473_152),
        ("l", 44_125_824, 44_662_976),
        ("xl", 67_251_712, 68_076_096),
    ],
)
def test_backbone_parameter_counts(name, plain, frelu):
    with torch.device("meta"):
        nets = [Backbone(f"tresnet_{name}", [(448, 448)], False, on) for on in (False, True)]
    assert [count(net) for net in nets] == [plain, frelu]


def test_the_published_default_steps_without_reading_the_device():
    with torch.device("meta"):
        model = tagger.Tagger(flags("--preset paper"), [""] * 12547)
        logits = model(torch.zeros(2, 3, 448, 448, dtype=torch.uint8))
        tagger.asymmetric_loss(logits, torch.zeros(2, 12547, dtype=torch.bool)).backward()
    assert (count(model.backbone), count(model.head)) == (44_662_976, 24_144_131)
    assert sum(isinstance(module, FReLU) for module in model.modules()) == 100
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)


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
    torch.testing.assert_close(ml_danbooru._translate(state), own, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "size", "tokens"),
    [("test_convnext", 64, 4), ("test_vit", 32, 4), ("swin_tiny_patch4_window7_224", 64, 4)],
)
def test_timm_layouts_give_tokens_and_no_unused_parameter(name, size, tokens):
    backbone = Backbone(name, [(size, size)], False, True)
    output = backbone(torch.randn(2, 3, size, size))
    assert output.shape == (2, tokens, backbone.width)
    output.sum().backward()
    assert all(p.grad is not None for p in backbone.parameters() if p.requires_grad)


def test_augmentation_equals_torchvision_at_the_reference_magnitudes():
    inputs, size, _ = vector("tagger", "weak_randaugment")
    pixels = np.random.default_rng(0).integers(20, 200, (inputs["height"], inputs["width"], 3))
    image = Image.fromarray(pixels.astype(np.uint8))
    assert list(tagger.OPERATIONS) == list(size)
    for sign in (1, -1):
        shear = math.degrees(math.atan(sign * size["ShearX"]))
        expected = {
            "Identity": image,
            "ShearX": TF.affine(image, 0, [0, 0], 1, [shear, 0], center=[0, 0]),
            "ShearY": TF.affine(image, 0, [0, 0], 1, [0, shear], center=[0, 0]),
            "TranslateX": TF.affine(image, 0, [int(sign * size["TranslateX"]), 0], 1, [0, 0]),
            "TranslateY": TF.affine(image, 0, [0, int(sign * size["TranslateY"])], 1, [0, 0]),
            "Rotate": TF.rotate(image, sign * size["Rotate"]),
            "Brightness": TF.adjust_brightness(image, 1 + sign * size["Brightness"]),
            "Contrast": TF.adjust_contrast(image, 1 + sign * size["Contrast"]),
            "Sharpness": TF.adjust_sharpness(image, 1 + sign * size["Sharpness"]),
            "Posterize": TF.posterize(image, int(size["Posterize"])),
            "AutoContrast": TF.autocontrast(image),
            "Equalize": TF.equalize(image),
        }
        for name, operation in tagger.OPERATIONS.items():
            same = np.asarray(operation(image, 0.3 * sign)) == np.asarray(expected[name])
            assert same.mean() > 0.995, name


@pytest.mark.parametrize("head", ["--num_of_groups 2", "--num_of_groups 512", "--use_ml_decoder 0"])
@pytest.mark.parametrize("tags", [["E", "x", "a", "y", "z", "c", "w", "v"], ["e", "a"]])
def test_old_tags_keep_their_logits_on_a_changed_vocabulary(tmp_path, head, tags):
    old = tagger.Tagger(flags(head), TAGS).eval()
    nn.init.normal_(old.head.bias)
    checkpoint.save(
        tmp_path / "old.pt",
        {
            "model": old.state_dict(),
            "about": {"tags": TAGS},
            "args": {"model_name": "tresnet_tiny"},
        },
    )
    start = tagger.TaggerFile(tmp_path / "old.pt")
    new = tagger.Tagger(flags(head), tags, start).eval()
    tagger.start_from(new, start)
    images = torch.rand(2, 3, 48, 48)
    before, after = old(images), new(images)
    for index, tag in enumerate(tags):
        if tag.lower() in TAGS:
            torch.testing.assert_close(after[:, index], before[:, TAGS.index(tag.lower())])
    assert len(after[0].unique()) == len(tags)  # no two tags share an output


def test_a_class_map_names_numbered_outputs_and_nothing_else(tmp_path):
    (names := tmp_path / "names.txt").write_text("b\na\n")

    def saved(tags):
        state = {"model": {"head.bias": torch.zeros(2)}, "args": {"model_name": ""}}
        checkpoint.save(tmp_path / "model.pt", {**state, "about": {"tags": tags}})
        return tagger.TaggerFile(tmp_path / "model.pt")

    assert saved(["0", "1"]).tags(names) == ["b", "a"]
    with pytest.raises(UserError, match="--class_map"):
        saved(["a", "b"]).tags(names)


def test_a_vit_takes_any_bucket():
    backbone = Backbone("test_vit", [(32, 32), (48, 32)], False, False)
    assert backbone(torch.zeros(1, 3, 24, 40)).shape[1] == 6


def test_fine_tuning_fails_if_nothing_fits(tmp_path):
    checkpoint.save(tmp_path / "other.pt", {"state_dict": {"encoder.weight": torch.ones(2, 2)}})
    with pytest.raises(UserError, match="no weight"):
        tagger.start_from(tagger.Tagger(flags(), TAGS), tagger.TaggerFile(tmp_path / "other.pt"))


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


@pytest.mark.parametrize(
    "text", ["--zsl 1", "--decoder_embedding 20", "--start_epoch 2", "--mean 1 2"]
)
def test_contradictions_name_their_flag(text):
    with pytest.raises(UserError, match=text.split()[0]):
        flags(text)
