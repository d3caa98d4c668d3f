"""A foundation model as --init: its architecture, its tokens, and the order of training."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from timm.models.vision_transformer import VisionTransformer

import train_patch_contrast as pc
from common import backbones
from common.data.images import read_image, to_tensor
from common.errors import UserError
from tests import helpers
from tests.helpers import column, newest, read_rows
from tests.methods.patch_contrast.inputs import model_of, read_photos, tiny, write_masked_photos

SCRIPT = "train_patch_contrast.py"
MEAN, STD = [0.4, 0.5, 0.6], [0.3, 0.2, 0.1]
SIZES = {"img_size": 32, "patch_size": 4, "embed_dim": 24, "depth": 3, "num_heads": 3}
EXTRAS = {"mlp_ratio": 2.0, "init_values": 0.5, "reg_tokens": 2, "no_embed_class": True}
SMALL = ["--image_size", 24, "--mlp_dim", 32, "--dim", 16, "--batch_size", 4, "--workers", 0]


def run(*flags, **options):
    return helpers.run(SCRIPT, *flags, **options)


def write_timm_folder(folder, name="vit_base_patch16_224", **options):
    net = timm.create_model(name, num_classes=0, **options)
    for parameter in net.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    folder.mkdir()
    save_file(net.state_dict(), folder / "model.safetensors")
    config = {"architecture": name, "model_args": options, "num_classes": 0}
    std = [STD[0] + 4e-7, *STD[1:]]  # more digits than a checkpoint keeps
    config["pretrained_cfg"] = {"mean": MEAN, "std": std}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def adapt(source, *flags):
    return model_of("--preset", "adapt", *SMALL, "--init", source, *flags)


def normalised(images, mean=MEAN, std=STD):
    mean, std = torch.tensor([mean, std]).view(2, 3, 1, 1)
    return (images / 255 - mean) / std


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_timm_folder(tmp_path_factory.mktemp("source") / "vit", **SIZES, **EXTRAS)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_masked_photos(tmp_path_factory.mktemp("photos"))


def command(photos, source):
    """Three steps an epoch, and the backbone joins in with the fourth."""
    data = ["--data_root", photos / "train/images", "--val_root", photos / "val/images"]
    length = ["--epochs", 2, "--head_epochs", 1, "--eval_every", 2, "--log_every", 1]
    training = ["--train_blocks", 2, "--weight_decay", 0.5, "--save_every", 1, "--keep", 0]
    start = ["--preset", "adapt", "--init", source, "--probe_root", photos]
    return [*start, *SMALL, *data, *length, *training]


@pytest.fixture(scope="module")
def adapted(photos, source, tmp_path_factory):
    """A run whose --init is gone."""
    folder = tmp_path_factory.mktemp("adapted")
    copy = shutil.copytree(source, folder / "source")
    run(*command(photos, copy), "--out_dir", folder / "run")
    shutil.rmtree(copy)
    return folder / "run"


# --------------------------------------------------------------------------------------- step 0


@pytest.mark.parametrize("preset", ["adapt", "tiny"])
def test_both_branches_begin_with_the_tokens_of_the_source(source, preset):
    model, args = model_of("--preset", preset, *SMALL, "--init", source)
    assert (args.patch_size, args.width, args.depth, args.heads) == (4, 24, 3, 3)
    theirs = timm.create_model(f"local-dir:{source}", pretrained=True, img_size=24).eval()
    images = torch.randint(256, (2, 3, 24, 24), dtype=torch.uint8)
    expected = theirs.forward_features(normalised(images))[:, 3:]
    for backbone in (model.backbone, model.momentum_backbone):
        torch.testing.assert_close(backbone(images), expected)


@pytest.mark.slow
def test_dinov2_begins_with_the_tokens_of_transformers():
    name = "facebook/dinov2-with-registers-small"
    transformers = pytest.importorskip("transformers")
    try:
        theirs = transformers.AutoModel.from_pretrained(name).eval()
    except OSError as error:
        pytest.skip(f"needs {name} from the hub: {error}")
    model, args = model_of("--preset", "adapt", "--init", name, "--data_root", "photos")
    assert args.cells == [14, 28, 112]
    images = torch.randint(256, (1, 3, 224, 224), dtype=torch.uint8)
    pixels = normalised(images, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    with torch.no_grad():
        expected = theirs(pixels).last_hidden_state[:, -256:]
        torch.testing.assert_close(model.backbone(images), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("patches", [2, 4, 6])
def test_cells_suit_any_even_number_of_patches(source, photos, patches):
    model, args = adapt(source, "--image_size", 4 * patches)
    samples = pc.Samples(read_photos(photos / "train/images"), args)
    rng = np.random.default_rng(0)
    batch = torch.utils.data.default_collate([samples.load(index, rng) for index in range(4)])
    loss, _ = pc.contrastive_loss(*model(batch["views"], batch["cells"]), batch, args)
    assert args.cells[:2] == [4, 8] and 0 < loss < torch.inf


@pytest.mark.parametrize(
    "flags",
    [
        "--patch_size 8",
        "--width 36",
        "--depth 2",
        "--heads 6",
        "--arch vit-small",
        "--image_size 20",
        "--image_size 26",
        "--cells 6 12 24",
    ],
)
def test_flags_that_contradict_the_weights_are_named(source, flags):
    with pytest.raises(UserError, match=flags.split()[0]):
        adapt(source, *flags.split())


def test_flags_may_repeat_the_weights_and_choose_cells(source):
    _, args = adapt(source, "--heads", 3, "--image_size", 20, "--cells", 4, 20, "--pairs", 5, 1)
    assert args.cells == [4, 20]


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("test_resnet", {}, "not a plain ViT"),
        ("vit_base_patch16_224", SIZES | {"qk_norm": True}, "other layers"),
        ("vit_base_patch16_224", SIZES | {"act_layer": "relu"}, "other tokens"),
    ],
)
def test_other_models_are_refused(tmp_path, name, options, reason):
    with pytest.raises(UserError, match=reason):
        adapt(write_timm_folder(tmp_path / "other", name, **options))


def test_a_backbone_from_scratch_gives_its_sizes_too(tmp_path):
    scratch, path = pc.PatchContrast(tiny()).backbone.eval(), tmp_path / "scratch.safetensors"
    pc.write_backbone(scratch, path)
    images = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    assert torch.equal(adapt(path, "--image_size", 32)[0].backbone(images), scratch(images))
    model, args = model_of("--preset", "paper", *SMALL, "--image_size", 224, "--init", path)
    assert model.backbone.architecture == scratch.architecture | {"img_size": 224}
    assert args.cells == [16, 32, 112]
    with pytest.raises(UserError, match="--heads"):
        model_of("--preset", "tiny", "--init", path, "--heads", 2)


# ------------------------------------------------------------------------------------- training


@pytest.mark.slow
def test_the_heads_train_first_and_then_the_last_blocks(adapted, source):
    start = adapt(source)[0].backbone.state_dict()
    states = [torch.load(path)["model"] for path in sorted(adapted.glob("checkpoints/*"))]

    def changed(state, branch):
        names = [name for name in start if not torch.equal(start[name], state[f"{branch}.{name}"])]
        return {".".join(name.split(".")[1:3]) for name in names}

    assert not torch.equal(states[1]["projectors.0.0.weight"], states[2]["projectors.0.0.weight"])
    assert changed(states[2], "backbone") == changed(states[2], "momentum_backbone") == set()
    assert changed(states[3], "backbone") == {"blocks.1", "blocks.2", "norm.weight", "norm.bias"}


@pytest.mark.slow
def test_a_run_stores_its_model_and_probes_from_step_0(adapted):
    saved = newest(adapted)
    assert (saved["about"]["mean"], saved["about"]["std"]) == (MEAN, STD)
    assert (saved["args"]["patch_size"], saved["args"]["cells"]) == (4, [4, 8, 12])
    assert [row["step"] for row in read_rows(adapted) if "val/miou" in row] == [0, 6]
    baseline, _ = saved["progress"]["baselines"]["val/miou"]
    assert baseline == column(adapted, "val/miou")[0] > column(adapted, "val/miou_position")[0]
    page = (adapted / "report.html").read_text()
    assert "<ul><li><b>val/miou " in page and "IoU by class" in page and "<td>green" in page


@pytest.mark.slow
def test_resume_is_exact_across_the_boundary_without_the_source(adapted, photos, source, tmp_path):
    copy, folder = shutil.copytree(source, tmp_path / "source"), tmp_path / "run"
    flags = [*command(photos, copy), "--out_dir", folder]
    run(*flags, "--stop_after", 2)
    shutil.rmtree(copy)
    run("--resume", folder, "--stop_after", 4, "--grad_checkpointing")
    run(*flags)
    helpers.assert_same_run(adapted, folder)


@pytest.mark.slow
def test_two_ranks_cross_the_boundary(adapted, photos, source, tmp_path):
    flags = [*command(photos, source), "--nproc", 2, "--shard_optimizer"]
    run(*flags, "--out_dir", tmp_path / "whole")
    assert column(tmp_path / "whole", "loss") == pytest.approx(column(adapted, "loss"), rel=1e-3)
    assert read_rows(tmp_path / "whole")[0] == pytest.approx(read_rows(adapted)[0], abs=1e-3)


@pytest.mark.slow
def test_the_config_of_a_run_repeats_it(adapted, source, tmp_path):
    run("--config", adapted / "config.yaml", "--init", source, "--out_dir", tmp_path)
    helpers.assert_same_run(adapted, tmp_path)


@pytest.mark.slow
def test_the_small_preset_fits_one_epoch_of_less_than_a_batch(photos, source, tmp_path):
    flags = ["--data_root", photos, "--init", source, "--image_size", 24, "--epochs", 1]
    result = run(*flags, "--workers", 0, "--out_dir", tmp_path)
    assert "--preset small, for under 100,000" in result.stdout
    assert "peak learning rate 0.0005" in result.stdout  # for 8 of the 12 photos
    stored = newest(tmp_path)["args"]
    assert (stored["preset"], stored["save_every"]) == ("small", 10)


def test_only_the_small_preset_shortens_the_momentum_and_only_its_own(source):
    def settled(*flags):
        args = model_of(*SMALL, "--init", source, "--epochs", 2, *flags)[1]  # 50 updates
        return args.momentum_rate, args.head_epochs

    assert settled("--preset", "small") == pytest.approx((0.8, 2 / 3))
    assert settled("--preset", "small", "--momentum_rate", 0.99, "--head_epochs", 1) == (0.99, 1)
    assert settled("--preset", "adapt") == (0.99, 1)


def test_a_small_set_gets_60_steps_in_the_same_proportions(source):
    args = model_of(*SMALL, "--init", source, "--preset", "small", "--batch_size", 20)[1]
    assert (args.epochs, args.head_epochs, args.warmup_epoch, args.eval_every) == (12, 4, 1, 4)


@pytest.mark.slow
def test_three_epochs_of_the_default_beat_a_frozen_dinov2_on_camvid(real_data, tmp_path):
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import jaccard_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    try:
        frozen, spec = backbones.load_backbone("facebook/dinov2-small", True, "--init", img_size=84)
    except UserError as error:
        pytest.skip(f"needs the hub: {error}")
    train = sorted(real_data.glob("camvid11/train/images/*"))[::5]
    val = sorted(real_data.glob("camvid11/val/images/*"))[::4]
    (tmp_path / "photos").mkdir()
    for path in train:
        shutil.copy(path, tmp_path / "photos")
    flags = ["--data_root", tmp_path / "photos", "--image_size", 84, "--val_images", 0]
    run(*flags, "--epochs", 3, "--workers", 0, "--out_dir", tmp_path / "run")
    run("--mode", "export", "--checkpoint", tmp_path / "run", "--output", tmp_path / "export")

    def examples(net, paths):
        """Each token, and the class at its centre. Class 11 is unlabelled."""
        images = torch.stack([to_tensor(read_image(path).resize((84, 84))) for path in paths])
        with torch.no_grad():
            tokens = net.eval().forward_features(normalised(images, spec["mean"], spec["std"]))
        masks = [Image.open(path.parents[1] / f"masks/{path.stem}.png") for path in paths]
        labels = np.ravel([mask.resize((6, 6), Image.Resampling.NEAREST) for mask in masks])
        return tokens[:, 1:].flatten(0, 1).numpy()[labels < 11], labels[labels < 11]

    def miou(net):
        peer = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, max_iter=300))
        tokens, labels = examples(net, val)
        guess = peer.fit(*examples(net, train)).predict(tokens)
        return jaccard_score(labels, guess, labels=np.unique(labels), average="macro")

    before = miou(frozen)
    after = miou(timm.create_model(f"local-dir:{tmp_path / 'export'}", pretrained=True))
    print(f"mIoU: frozen {before:.3f}, adapted {after:.3f}")
    assert after > before


@pytest.mark.slow
def test_eval_repeats_the_probe(adapted):
    metrics = run("--mode", "eval", "--checkpoint", adapted).metrics
    assert metrics["val/miou"] == column(adapted, "val/miou")[-1]


# ------------------------------------------------------------------------------ using the result


@pytest.mark.slow
@pytest.mark.parametrize("name", ["backbone.safetensors", "backbone.pth"])
def test_the_export_gives_the_same_tokens_everywhere(adapted, photos, tmp_path, name):
    export = tmp_path / name
    run("--mode", "export", "--checkpoint", adapted, "--output", export)
    about = json.loads((tmp_path / "backbone.vit.json").read_text())
    nets = [
        timm.create_model("vit_base_patch16_224", **about["architecture"], num_classes=0),
        VisionTransformer(**about["architecture"], num_classes=0),
    ]
    for net in nets:
        net.load_state_dict(torch.load(export) if name.endswith("pth") else load_file(export))

    image = read_image(photos / "val/images/0.jpg").resize((24, 24))
    pixels = to_tensor(image)[None]
    expected = pc.load(adapted, "cpu").model(pixels).detach()
    for path in (adapted, export):
        net, spec = backbones.load_backbone(str(path), True, "--backbone")
        assert (spec["mean"], spec["std"]) == (about["mean"], about["std"]) == (MEAN, STD)
        nets.append(net)
        assert torch.equal(adapt(path)[0].backbone(pixels), expected)
        [tokens] = pc.load(path, "cpu").predict([image], features="patch")
        assert tokens.reshape(1, 36, 24) == pytest.approx(expected.numpy(), abs=1e-5)
    for net in nets:
        tokens = net.eval().forward_features(normalised(pixels))[:, net.num_prefix_tokens :]
        torch.testing.assert_close(tokens, expected)


def test_timm_loads_an_exported_folder_at_any_size(source, tmp_path):
    backbone = adapt(source)[0].backbone
    pc.write_backbone(backbone, tmp_path)
    name = f"local-dir:{tmp_path}"
    net = timm.create_model(name, pretrained=True).eval()
    config = timm.data.resolve_model_data_config(net)
    assert [[*config[key]] for key in ("mean", "std", "input_size")] == [MEAN, STD, [3, 24, 24]]

    images = torch.randint(256, (2, 3, 40, 16), dtype=torch.uint8)
    expected = backbone(images)
    resized = timm.create_model(name, pretrained=True, img_size=(40, 16)).eval()
    for each in (net, resized):
        torch.testing.assert_close(each.forward_features(normalised(images))[:, 3:], expected)
        torch.testing.assert_close(each(normalised(images)), expected.mean(1))
    assert net.forward_features(torch.zeros(1, 3, 30, 17)).shape == (1, 3 + 8 * 5, 24)

    square = images[:, :, :16]
    for spelling in (str(tmp_path), name):  # as the other scripts load a backbone
        net, _ = backbones.load_backbone(spelling, True, "--backbone", img_size=16)
        tokens = net.eval().forward_features(normalised(square))[:, 3:]
        torch.testing.assert_close(tokens, backbone(square))


@pytest.mark.slow
def test_an_adapted_run_as_init_brings_the_heads_that_fit(adapted):
    saved = newest(adapted)["model"]
    torch.testing.assert_close(adapt(adapted)[0].state_dict(), saved, rtol=0, atol=0)
    model, _ = model_of("--preset", "tiny", "--init", adapted)  # other heads, and 32 px
    assert torch.equal(model.momentum_backbone.net.norm.bias, saved["backbone.net.norm.bias"])
    assert model.backbone.about()["mean"] == MEAN


def test_added_layers_carry_over_from_a_folder_named_like_a_model(source, tmp_path, monkeypatch):
    def make_backbone(*arguments):
        backbone = pc.ViT(*arguments)
        backbone.extra = torch.nn.Linear(2, 2)
        return backbone

    monkeypatch.setattr(pc, "make_backbone", make_backbone)
    monkeypatch.chdir(tmp_path)
    first, _ = adapt(source)
    pc.write_backbone(first.backbone, tmp_path / "vit_small_patch16_224/backbone.safetensors")
    second, _ = adapt("vit_small_patch16_224", "--image_size", 16)
    for backbone in (second.backbone, second.momentum_backbone):
        assert torch.equal(backbone.extra.weight, first.backbone.extra.weight)


@pytest.mark.slow
def test_an_export_is_scored_with_the_probe_alone(adapted, photos, tmp_path):
    run("--mode", "export", "--checkpoint", adapted, "--output", tmp_path / "b.pth")
    flags = ["--checkpoint", tmp_path / "b.pth", "--probe_root", photos, "--batch_size", 4]
    metrics = run("--mode", "eval", *flags, "--workers", 0).metrics
    assert metrics["val/miou"] == pytest.approx(column(adapted, "val/miou")[-1])
