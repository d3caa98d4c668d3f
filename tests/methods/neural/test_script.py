"""The encoder's arithmetic: reference values, plain versions and peers."""

import copy
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from sklearn.linear_model import Ridge, RidgeCV

import train_neural as script
from common import checkpoint
from common.errors import UserError
from common.methods.neural import ridge
from common.methods.neural.augment import shift, smooth_resize
from common.methods.neural.model import CLIP, Tower
from common.methods.neural.published import _read_config
from common.methods.neural.report import finite_mean, score_voxels
from common.optim import adamw, set_lr
from tests.helpers import vector

ALPHAS = [0.01, 0.1, 1.0, 10.0, 100.0]


def parse(*flags):
    return script.parse_args([str(flag) for flag in flags])


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def near(values, tolerance):
    return pytest.approx(np.array(values), **tolerance)


def test_shift_reference():
    inputs, expected, _ = vector("neural", "shift")
    offsets = torch.tensor(inputs["offsets_dy_dx"])
    images = torch.tensor(inputs["image"]).expand(len(offsets), 2, -1, -1)
    assert shift(images, offsets)[:, 1].tolist() == expected["shifted"]


@given(st.integers(1, 7), st.integers(1, 7), st.integers(-9, 9), st.integers(-9, 9))
def test_shift_is_a_crop_of_the_padded_image(height, width, dy, dx):
    image = torch.randn(1, height, width, 3).permute(0, 3, 1, 2)
    padded = F.pad(image, (9, 9, 9, 9), mode="replicate")
    plain = padded[..., 9 + dy : 9 + dy + height, 9 + dx : 9 + dx + width]
    assert torch.equal(shift(image, torch.tensor([[dy, dx]])), plain)


@given(st.integers(2, 60), st.integers(2, 60), st.integers(1, 20))
def test_resize_is_a_blur_and_a_zoom(height, width, side):
    pixels = np.random.default_rng(0).random((height, width))
    sigma = [max(0, (size / side - 1) / 2) for size in pixels.shape]
    blurred = ndimage.gaussian_filter(pixels, sigma, mode="mirror")
    zoom = [side / height, side / width]
    plain = ndimage.zoom(blurred, zoom, order=1, mode="mirror", grid_mode=True)
    assert smooth_resize(double(pixels)[None], side)[0].numpy() == pytest.approx(plain, abs=1e-5)


@pytest.fixture(scope="module")
def hub_clip(tmp_path_factory):
    """A small CLIP with random weights, saved by transformers."""
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.CLIPVisionConfig(
        hidden_size=128, intermediate_size=200, num_hidden_layers=2, num_attention_heads=2
    )
    model = transformers.CLIPVisionModelWithProjection(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    folder = tmp_path_factory.mktemp("clip")
    model.save_pretrained(folder)
    return model, folder


def clip_tower(path, *flags):
    return Tower(parse("--preset", "paper", "--backbone", path, *flags))


def test_clip_matches_transformers(hub_clip):
    model, folder = hub_clip
    images = torch.randn(2, 3, 224, 224)
    theirs = model(pixel_values=images, output_hidden_states=True)
    tower = clip_tower(folder, "--layers", "0", "--grid", 7)
    embedding, inner = tower.parts(images)
    torch.testing.assert_close(embedding, theirs.image_embeds, atol=1e-4, rtol=0)
    patches = theirs.hidden_states[1][:, 1:].transpose(1, 2).flatten(1)
    torch.testing.assert_close(inner, patches, atol=1e-4, rtol=0)
    torch.testing.assert_close(tower(images).norm(dim=1), torch.ones(2))
    with_gelu = clip_tower(folder, "--quick_gelu", 0).parts(images)[0]
    assert (with_gelu - embedding).abs().max() > 1e-3


def test_clip_files_in_openais_and_timms_layout(hub_clip, tmp_path):
    tower, images = clip_tower(hub_clip[1]), torch.randn(1, 3, 224, 224)
    net = tower.net
    state = {
        "conv1.weight": net.patch_embed.proj.weight,
        "class_embedding": net.cls_token[0, 0],
        "positional_embedding": net.pos_embed[0],
        "proj": net.head.weight.T,
    }
    for kind in ("weight", "bias"):
        modules = {"ln_pre.": net.norm_pre, "ln_post.": net.norm}
        for number, block in enumerate(net.blocks):
            parts = {"ln_1.": block.norm1, "ln_2.": block.norm2, "attn.in_proj_": block.attn.qkv}
            parts |= {"attn.out_proj.": block.attn.proj}
            parts |= {"mlp.c_fc.": block.mlp.fc1, "mlp.c_proj.": block.mlp.fc2}
            modules |= {f"transformer.resblocks.{number}.{k}": v for k, v in parts.items()}
        state |= {name + kind: getattr(module, kind) for name, module in modules.items()}
    state = {f"visual.{name}": value for name, value in state.items()}
    torch.save({**state, "logit_scale": torch.ones(())}, tmp_path / "openai.pt")
    checkpoint.save_safetensors(tmp_path / "timm.safetensors", net.state_dict())
    for name in ("openai.pt", "timm.safetensors"):
        assert torch.equal(clip_tower(tmp_path / name)(images), tower(images))
    torch.save({"weight": torch.ones(1)}, tmp_path / "other.pt")
    with pytest.raises(UserError, match="does not hold a CLIP ViT"):
        clip_tower(tmp_path / "other.pt")


@pytest.mark.parametrize(
    ("form", "tag", "quick"),
    [("clip", "laion2b", False), ("clip", "openai", True), ("clip_quickgelu", "dfn2b", True)],
)
def test_timms_config_file_tells_the_activation(tmp_path, form, tag, quick):
    config = {"architecture": f"vit_base_patch16_{form}_224", "pretrained_cfg": {"tag": tag}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert _read_config(tmp_path) == (None, quick)


def test_the_demos_random_weights_never_pass_for_trained_ones(capsys):
    assert parse("--backbone", "clip.pt").pretrained
    args = parse("--backbone", "test_resnet")
    args.resume_from = None
    script.training_tower(args)
    assert "--pretrained 1" in capsys.readouterr().err


@pytest.mark.slow
def test_the_default_tower_is_transformers_default_clip(tmp_path):
    transformers = pytest.importorskip("transformers")
    model = transformers.CLIPVisionModelWithProjection(transformers.CLIPVisionConfig()).eval()
    model.save_pretrained(tmp_path)
    tower, images = clip_tower(CLIP, "--pretrained", 0), torch.randn(1, 3, 224, 224)
    tower.load_state_dict(clip_tower(tmp_path).state_dict())
    expected = model(pixel_values=images).image_embeds.detach()
    torch.testing.assert_close(tower.parts(images)[0], expected, atol=1e-4, rtol=0)


def test_a_failed_download_is_an_error(monkeypatch):
    def offline(*arguments, **options):
        raise ConnectionError("no network")

    monkeypatch.setattr("timm.create_model", offline)
    with pytest.raises(UserError, match=r"cannot load the pretrained weights .* no network"):
        clip_tower(CLIP)


@pytest.mark.parametrize("name", ["preprocess_256", "preprocess_425"])
def test_preprocessing_reference(name, hub_clip):
    inputs, expected, tolerance = vector("neural", name)
    c, i, j = np.indices((3, inputs["size"], inputs["size"]))
    pixels = smooth_resize(torch.tensor((7 * i + 13 * j + i * j + 50 * c) % 256).byte(), 224)
    rows, columns = np.array(inputs["points_row_col"]).T
    tower = clip_tower(hub_clip[1])
    for gain, key in ((1, "rgb_at_points"), (1.05, "rgb_at_points_gain_1.05")):
        x = tower.normalise(gain * pixels).numpy()
        assert near(expected[key], tolerance) == x[:, rows, columns].T
    x = tower.normalise(pixels).double().numpy()
    assert near(expected["channel_mean"], tolerance) == x.mean((1, 2))
    assert near(expected["channel_std"], tolerance) == x.std((1, 2))


def test_defaults_and_schedule_are_the_published_ones():
    args = parse("--images", "a", "--responses", "b")
    assert (args.solver, args.backbone, args.epochs, args.batch_size) == ("adamw", CLIP, 100, 32)
    assert (args.gain, args.shift, args.noise, args.weight_decay) == (0.05, 4, 0.05, 0.015)
    inputs, expected, tolerance = vector("neural", "lr_schedule")
    args.epochs = inputs["epochs"]
    rates = [script.learning_rate(epoch, args) for epoch in range(args.epochs)]
    assert rates == pytest.approx(expected["lr"], **tolerance)


def test_published_flags(tmp_path):
    args = parse("--save_loc", tmp_path, "--exp_name", "s{}", "--subject_id", "1,2", "--gpus", 2)
    assert (args.out_dir, args.subject_id, args.nproc) == (str(tmp_path / "s1_2"), [1, 2], 2)


def test_adamw_reference():
    inputs, expected, tolerance = vector("neural", "adamw_three_epochs")
    args = parse(*(f"--{name}={inputs[name]}" for name in ("lr_init", "lr_decay", "epochs")))
    linear = torch.nn.Linear(3, 2).double()
    linear.load_state_dict({name: double(inputs[name]) for name in ("weight", "bias")})
    optimizer = adamw(linear, args.lr_init, inputs["weight_decay"], decay_all=True)
    features = F.normalize(double(inputs["features"]))
    assert linear(features).detach().numpy() == near(expected["initial_prediction"], tolerance)
    for epoch, wanted in enumerate(expected["loss_before_each_step"]):
        loss = script.squared_error(linear(features), double(inputs["targets"]), 2)
        assert loss.item() == pytest.approx(wanted, **tolerance)
        optimizer.zero_grad()
        loss.backward()
        set_lr(optimizer, script.learning_rate(epoch, args))
        optimizer.step()
    for name, value in linear.state_dict().items():
        assert value.numpy() == near(expected[f"linear.{name}"], tolerance)


def test_a_step_never_reads_the_device_and_leaves_the_tower_frozen():
    model = script.Encoder(Tower(parse()), {"a": 3, "b": 2}).to("meta").train()
    with torch.device("meta"):
        images, target = torch.zeros(4, 3, 48, 48), torch.zeros(4, 5)
        batch = {"image": images, "noise": images, "offset": torch.zeros(4, 2).long()}
        batch["gain"] = torch.ones(4)
    inputs = script.augmented(batch, model.tower, parse())
    script.squared_error(model(inputs), target, 5).backward()
    trained = [name for name, value in model.named_parameters() if value.grad is not None]
    assert trained == ["linear.weight", "linear.bias"]
    assert not any(module.training for module in model.tower.modules())


def test_the_fingerprint_follows_weights_and_pooling():
    tower = Tower(parse())
    same, regridded, changed = (copy.deepcopy(tower) for _ in range(3))
    regridded.grid += 1
    next(changed.parameters()).view(-1)[0] += 1e-3
    assert same.fingerprint() == tower.fingerprint()
    assert len({other.fingerprint() for other in (tower, regridded, changed)}) == 3


def test_an_unknown_layer_lists_the_known_ones():
    with pytest.raises(UserError, match=r"no layer9\. It has .*layer2"):
        Tower(parse("--layers", "layer9"))


@pytest.mark.parametrize("name", ["ridge_fixed", "ridge_loo", "ridge_repeat_weighted"])
def test_ridge_reference(name):
    inputs, expected, tolerance = vector("neural", name)
    counts = double(inputs["repeats"]) if "repeats" in inputs else None
    alphas = inputs.get("alphas") or [inputs["alpha"]]
    fit = ridge.fit_ridge(double(inputs["X"]), double(inputs["Y"]), alphas, counts)
    for key, values in expected.items():
        assert getattr(fit, key.replace("loo_mse", "errors")).numpy() == near(values, tolerance)


def problem(rows, features, targets=12):
    rng = np.random.default_rng(rows)
    x = rng.normal(size=(rows, features)) / features**0.5 + 1
    x[:, -1] = x[:, 0]  # so that it is never of full rank
    noise = rng.normal(size=(rows, targets)) * np.geomspace(0.05, 5, targets)
    return x, x @ rng.normal(size=(features, targets)) + noise + 7, rng.integers(1, 4, rows)


@pytest.mark.parametrize("shape", [(200, 8), (31, 30), (30, 31), (25, 300)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_ridge_matches_scikit_learn(shape, dtype, monkeypatch):
    monkeypatch.setattr(ridge, "_CHUNK", 5 * shape[0])
    x, y, counts = problem(*shape)
    theirs = RidgeCV(ALPHAS, alpha_per_target=True).fit(x, y, sample_weight=counts)
    fit = ridge.fit_ridge(double(x).to(dtype), double(y), ALPHAS, torch.tensor(counts), "loo")
    tolerance = {"abs": 1e-3 if dtype == torch.float32 else 1e-8}
    assert fit.alpha.numpy() == pytest.approx(theirs.alpha_)
    assert fit.weight.numpy() == near(theirs.coef_, tolerance)
    assert fit.bias.numpy() == near(theirs.intercept_, tolerance)


@pytest.mark.parametrize("shape", [(200, 8), (25, 300)])
def test_generalised_cross_validation_matches_its_definition(shape):
    x, y, _ = problem(*shape)
    fit = ridge.fit_ridge(double(x), double(y), ALPHAS, cv="gcv")
    for alpha, errors in zip(ALPHAS, fit.errors, strict=True):
        hat = Ridge(alpha).fit(x, np.eye(len(x))).predict(x)
        plain = ((y - hat @ y) ** 2).mean(0) / (1 - hat.trace() / len(x)) ** 2
        assert errors.numpy() == pytest.approx(plain, rel=1e-6)


def test_a_nan_target_spoils_no_other():
    x, y, _ = problem(40, 5)
    clean = ridge.fit_ridge(double(x), double(y), ALPHAS)
    y[3, 0] = np.nan
    fit = ridge.fit_ridge(double(x), double(y), ALPHAS)
    assert fit.weight[0].isnan().all() and fit.alpha[0].isnan()
    assert torch.equal(fit.weight[1:], clean.weight[1:])


def test_penalties_at_an_end_are_reported_unless_the_voxels_are_noise(capsys):
    chosen = torch.tensor([0.01, 1.0, 100.0])
    script.check_penalties("s", chosen, torch.tensor([0.5, 0.5, 0.0]), ALPHAS)
    warnings = capsys.readouterr().err
    assert "smallest" in warnings and "largest" not in warnings
    script.check_penalties("s", chosen, torch.tensor([0.0, 0.5, 0.5]), ALPHAS)
    assert "largest" in capsys.readouterr().err


def test_scores_reference():
    inputs, expected, tolerance = vector("neural", "metrics")
    ceiling = np.array(inputs["noise_ceiling"])
    scores = score_voxels(double(inputs["prediction"]), double(inputs["target"]), ceiling)
    for ours, theirs in (("r", "pearson_r"), ("r2", "r2"), ("score", "score")):
        assert scores[ours] == near(expected[theirs], tolerance)
    assert finite_mean(scores["score"]) == pytest.approx(expected["mean_score"], **tolerance)


def test_unusable_voxels_score_nan_and_a_flat_prediction_scores_zero():
    predicted, measured = torch.randn(2, 9, 4)
    measured[:, 0], measured[2, 1], predicted[:, 2], predicted[:, 3] = 0.1, np.inf, np.nan, 1
    for values in score_voxels(predicted, measured, np.ones(4)).values():
        assert np.isnan(values).tolist() == [True, True, True, False]
    assert score_voxels(predicted, measured)["r"][3] == 0


@pytest.mark.parametrize("piece", [1, 3, 7])
def test_projection_reference(piece):
    inputs, expected, tolerance = vector("neural", "projection")
    weight, bank = torch.tensor([*inputs["weight"], [0, 0, 0, 0]]), torch.tensor(inputs["bank"])
    for scale in inputs["scales"]:
        projection = script.Projection(weight, torch.ones(4), 4, scale, top=2)
        for rows in torch.arange(len(bank)).split(piece):
            projection.add(F.normalize(bank[rows]), bank[rows], rows)
        blends, count = projection.result()
        assert blends[:3].numpy() == near(expected[f"scale_{scale}"], tolerance)
        assert blends[3].isnan().all()
        shares = (scale * F.normalize(weight[:3]) @ F.normalize(bank).T).softmax(1)
        torch.testing.assert_close(count[:3], 1 / shares.square().sum(1), atol=1e-3, rtol=0)
        top = (weight[:3] @ F.normalize(bank).T + 1).topk(2)
        assert torch.equal(projection.top_images[:3], top.indices)
        torch.testing.assert_close(projection.top_responses[:3], top.values)
