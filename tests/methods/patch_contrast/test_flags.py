"""Published spellings, and flag values that are refused."""

import pytest

import train_patch_contrast as pc
from common.errors import UserError
from tests.methods.patch_contrast.inputs import tiny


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
        "--preset adapt",
    ],
)
def test_bad_flags_are_named(flags):
    with pytest.raises(UserError, match=flags.split()[0]):
        tiny(*flags.split())
