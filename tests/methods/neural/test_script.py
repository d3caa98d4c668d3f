"""The script's flags, samples, loss, training step and projection."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms

import train_neural as script
from common.augment import shift
from common.backbones import CLIP
from common.errors import UserError
from common.loader import as_batch
from common.methods.neural import data
from common.methods.neural.model import FeatureScaler, Tower
from common.optim import adamw, set_lr
from tests.helpers import vector
from tests.methods.neural import files
from tests.methods.neural.helpers import double, near, parse, read


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", ("small", "ridge", "auto", ["auto"])),
        ("--backbone resnet18 --eval_every 9", ("small", "ridge", "auto", ["auto"])),
        ("--val_share 0.2 --layers none", ("small", "ridge", None, None)),
        ("--folds 3 --epochs 2", ("small", "ridge", 3, ["auto"])),
        ("--epochs 2", ("paper", "adamw", None, None)),
        ("--solver adamw", ("paper", "adamw", None, None)),
        ("--neural_activity_path a", ("paper", "adamw", None, None)),
        ("--preset paper --folds 3", ("paper", "ridge", 3, None)),
        ("--preset small --solver adamw", ("small", "adamw", None, ["auto"])),
    ],
)
def test_the_recipe_follows_the_flags(tmp_path, flags, expected):
    args = parse("--images", tmp_path, "--responses", "b", *flags.split())
    assert (args.preset, args.solver, args.folds, args.layers) == expected


def test_a_set_of_the_papers_size_takes_its_recipe(tmp_path, monkeypatch):
    monkeypatch.setattr(script, "PAPER_IMAGES", 3)
    for number, preset in enumerate(["small", "small", "paper"]):
        (tmp_path / f"{number}.png").touch()
        assert parse("--images", tmp_path).preset == parse("--algonauts", tmp_path).preset == preset


@pytest.mark.parametrize(
    ("scale", "offset", "flags", "is_standardised"),
    [(0.7, 0, [], False), (1, 1, [], True), (1e-3, 0, [], True), (9, 9, ["--zscore=0"], False)],
)
def test_adamw_standardises_all_but_z_scores(tmp_path, scale, offset, flags, is_standardised):
    rng = np.random.default_rng(0)
    np.save(tmp_path / "x.npy", rng.normal(size=(400, 2)))
    np.save(tmp_path / "y.npy", offset + scale * rng.normal(size=(400, 3)))
    study = read("--features", tmp_path / "x.npy", "--responses", tmp_path / "y.npy")
    model = script.Encoder(FeatureScaler(2), {"subj01": 3})
    script.standardise(model, study, parse(*flags))
    centre, spread = (offset, scale) if is_standardised else (0, 1)
    assert model.centre.numpy() == pytest.approx(centre, abs=0.2 * scale)
    assert model.spread.numpy() == pytest.approx(spread, rel=0.15)


def test_the_papers_defaults_and_schedule():
    args = parse("--images", "a", "--responses", "b", "--preset", "paper")
    assert (args.solver, args.backbone, args.epochs, args.batch_size) == ("adamw", CLIP, 100, 32)
    assert (args.gain, args.shift, args.noise, args.weight_decay) == (0.05, 4, 0.05, 0.015)
    inputs, expected, tolerance = vector("neural", "lr_schedule")
    args.epochs = inputs["epochs"]
    rates = [script.learning_rate(epoch, args) for epoch in range(args.epochs)]
    assert rates == pytest.approx(expected["lr"], **tolerance)


def test_published_flags(tmp_path):
    args = parse("--save_loc", tmp_path, "--exp_name", "s{}", "--subject_id", "1,2", "--gpus", 2)
    assert (args.out_dir, args.subject_id, args.nproc) == (str(tmp_path / "s1_2"), [1, 2], 2)
    with pytest.raises(UserError, match="not both"):
        parse("--save_loc", tmp_path, "--out_dir", tmp_path)


def test_flags_without_an_effect_are_noted():
    args = parse("--responses=a", "--val_responses=b", "--val_share=0.3", "--eval_every=2")
    assert [note.split()[0] for note in args._flags.notes] == ["--val_share", "--eval_every"]


def test_adamw_reference():
    inputs, expected, tolerance = vector("neural", "adamw_three_epochs")
    args = parse(*(f"--{name}={inputs[name]}" for name in ("lr_init", "lr_decay", "epochs")))
    linear = torch.nn.Linear(3, 2).double()
    linear.load_state_dict({name: double(inputs[name]) for name in ("weight", "bias")})
    optimizer = adamw(linear, args.lr_init, inputs["weight_decay"], decay_all=True)
    features = F.normalize(double(inputs["features"]))
    assert linear(features).detach().numpy() == near(expected["initial_prediction"], tolerance)
    usable = torch.ones(2, dtype=torch.bool)
    for epoch, wanted in enumerate(expected["loss_before_each_step"]):
        loss = script.squared_error(linear(features), double(inputs["targets"]), usable)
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
        batch = {"image": images, "offset": torch.zeros(4, 2).long()}
        batch |= {"gain": torch.ones(4), "noise": torch.zeros(4).long()}
    inputs = script.augmented(batch, model.tower, parse())
    script.squared_error(model(inputs), target, model.usable).backward()
    trained = [name for name, value in model.named_parameters() if value.grad is not None]
    assert trained == ["linear.weight", "linear.bias"]
    assert not any(module.training for module in model.tower.modules())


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


def test_augmentation_has_the_published_ranges(tmp_path):
    flags, _ = files.write_plain(tmp_path)
    args = parse(*flags, "--preset=tiny", "--shift", 4)
    samples = script.Samples(study := read(*flags), args)
    drawn = [samples.load(0, np.random.default_rng(seed)) for seed in range(100)]
    gains = [sample["gain"] for sample in drawn]
    assert 0.95 <= min(gains) < 0.96 and 1.04 < max(gains) <= 1.05
    assert set(np.ravel([sample["offset"] for sample in drawn])) == set(range(-4, 5))

    batch, tower = as_batch(drawn), Tower(args)
    assert batch["image"].dtype == torch.uint8 and batch["noise"].shape == (100,)
    images = script.Images(study.stimuli, args)
    unrounded = torch.tensor(images.load(samples.shown[0], None)["image"])
    plain = tower.normalise(unrounded * batch["gain"].view(-1, 1, 1, 1))
    noise = script.augmented(batch, tower, args) - shift(plain, batch["offset"])
    assert noise.std() == pytest.approx(0.05, rel=0.01) and noise.mean().abs() < 1e-3
    between_samples = torch.corrcoef(noise.flatten(1)).fill_diagonal_(0)
    assert between_samples.abs().max() < 0.07
    assert (noise.abs() > 0.1).float().mean() == pytest.approx(0.0455, abs=0.003)  # as a Gaussian


def test_a_samples_noise_does_not_depend_on_its_batch(tmp_path):
    flags, _ = files.write_plain(tmp_path)
    args = parse(*flags, "--preset=tiny")
    samples, tower = script.Samples(read(*flags), args), Tower(args)
    drawn = [samples.load(index, np.random.default_rng(index)) for index in range(4)]
    together = script.augmented(as_batch(drawn), tower, args)
    script.noise_images.cache_clear()  # as in another process
    assert torch.equal(script.augmented(as_batch(drawn[:1:-1]), tower, args), together[[3, 2]])


@pytest.mark.parametrize("seed", range(6))
def test_the_bank_is_cropped_as_by_torchvision(seed):
    rng = np.random.default_rng(seed)
    image = Image.fromarray(rng.integers(256, size=(*rng.integers(20, 150, 2), 3), dtype=np.uint8))
    ours = script.Images(data.Stimuli([image]), parse(), crop=True).load(0, rng)["image"]
    resized = transforms.Resize(48, transforms.InterpolationMode.BICUBIC)(image)
    assert np.array_equal(ours.permute(1, 2, 0), transforms.CenterCrop(48)(resized))


def test_a_long_strip_is_cropped_and_shown():
    bank = data.Stimuli([Image.new("RGB", (1_000_000, 1), "red")])
    pixels = script.Images(bank, parse(), crop=True).load(0, None)["image"]
    assert pixels.shape == (3, 48, 48) and pixels[0].min() == 255
    assert (np.asarray(script.report._sheet(bank, [0])) == (255, 0, 0)).all(2).any()


def test_the_cache_goes_by_content_and_by_the_flags_that_may_matter(tmp_path):
    flags = [*files.write_plain(tmp_path)[0], "--preset=tiny", "--cache_dir", tmp_path / "cache"]
    tower = Tower(parse(*flags))

    def extract(*more):
        args = parse(*flags, *more)
        features = script.extract(tower, data.Study(args).stimuli, args)
        return features, len([*tmp_path.glob("cache/*")])

    first, _ = extract()
    (tmp_path / "images/img0.png").rename(tmp_path / "images/img00.png")
    assert extract("--lr_init", 1, "--epochs", 7, "--val_share", 0.3, "--solver=ridge")[1] == 1
    assert extract("--image_size", 32)[1] == 2
    Image.fromarray(files.pixels(100)).save(tmp_path / "images/img1.png")
    assert (extract()[0] != first).any(1).nonzero().tolist() == [[1]]


@pytest.mark.parametrize("piece", [1, 3, 7])
def test_projection_reference(piece):
    inputs, expected, tolerance = vector("neural", "projection")
    weight, bank = torch.tensor([*inputs["weight"], [0, 0, 0, 0]]), torch.tensor(inputs["bank"])
    rows = torch.cat([F.normalize(bank), bank], dim=1)
    batches = [{"index": part, "row": rows[part]} for part in torch.arange(len(bank)).split(piece)]
    for scale in inputs["scales"]:
        args = parse("--logit_scale", scale, "--top", 2)
        blends, count, images, responses = script.project(weight, torch.ones(4), batches, args)
        assert blends[:3].numpy() == near(expected[f"scale_{scale}"], tolerance)
        assert blends[3].isnan().all()
        shares = (scale * F.normalize(weight[:3]) @ F.normalize(bank).T).softmax(1)
        torch.testing.assert_close(count[:3], 1 / shares.square().sum(1), atol=1e-3, rtol=0)
        top = (weight[:3] @ F.normalize(bank).T + 1).topk(2)
        assert torch.equal(images[:3], top.indices)
        torch.testing.assert_close(responses[:3], top.values)
