"""The choice of a preset, published spellings, and flag values that are refused."""

import pytest
import torch

import train_patch_contrast as pc
from common.errors import UserError
from tests.methods.patch_contrast.inputs import tiny


def plain(folder, *flags):
    (folder / "photo.jpg").touch()
    return pc.parse_args(["--data_root", str(folder), *map(str, flags)])


@pytest.mark.parametrize(
    ("flags", "preset", "init"),
    [
        ("", "small", "facebook/dinov2-small"),
        ("--colour 0 --image_size 112", "small", "facebook/dinov2-small"),
        ("--init some/vit --cells 16 32 112", "small", "some/vit"),
        ("--preset adapt --init some/vit", "adapt", "some/vit"),
        ("--preset paper", "paper", None),
        ("--arch vit-base", "paper", None),
        ("--image_size 256 --cells 16 32 128", "paper", None),
        ("--loss published --decay_all", "paper", None),
    ],
)
def test_the_preset_of_a_small_set(tmp_path, flags, preset, init):
    args = plain(tmp_path, *flags.split())
    assert (args.preset, args.init) == (preset, init)
    assert args.epochs == (800 if preset == "paper" else 3)


@pytest.mark.parametrize(("count", "preset"), [(99_999, "small"), (100_000, "paper")])
def test_a_large_set_takes_the_published_recipe(tmp_path, monkeypatch, count, preset):
    monkeypatch.setattr(pc.files, "walk", lambda *arguments: iter(range(count)))
    assert plain(tmp_path).preset == preset


def test_a_published_init_takes_the_published_recipe_and_ours_keeps_its_own(tmp_path):
    backbone = pc.ViT(pc.architecture(tiny()))
    torch.save(backbone.exported(), tmp_path / "published.pth")
    assert plain(tmp_path, "--init", tmp_path / "published.pth", "--heads", 4).preset == "paper"
    for stored, expected in {"adapt": "small", "small": "small", "imagenet": "paper"}.items():
        pc.write_backbone(backbone, tmp_path / stored, args={"preset": stored})
        assert plain(tmp_path, "--init", tmp_path / stored).preset == expected


def test_published_flags():
    words = (
        "--data-root x --nepoch 3 --divide-size 112 --divide_size2 224 --max_size 7 --max-size3 1"
    )
    args = pc.parse_args(words.split())
    assert (args.epochs, args.cells, args.pairs) == (3, [16, 112, 224], [7, 10, 1])
    args = pc.parse_args(["--preset", "imagenet"])
    assert (args.epochs, args.warmup_epoch, args.batch_size) == (200, 30, 512)


@pytest.mark.parametrize(
    "flags",
    [
        "--image_size 40",
        "--patch_size 16",
        "--cells 8 16",
        "--cells 8 8 32",
        "--cells 32 16 8",
        "--heads 5",
        "--batch_size 1",
        "--min_iou 1",
        "--jitter_strength 0 0 0 0.6",
        "--max_size 1 2",
        "--head_epochs 99",
    ],
)
def test_bad_flags_are_named(flags):
    with pytest.raises(UserError, match=flags.split()[0]):
        tiny(*flags.split())
