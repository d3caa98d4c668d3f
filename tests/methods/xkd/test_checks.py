"""Flags that are refused, warned of, or without effect."""

import pytest
import torch

from common.errors import UserError
from common.methods.xkd.checks import warn_of_flags
from tests.methods.xkd.helpers import parse


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--crop_size 224", r"\(8, 193, 193\) .* --spatial_ratio"),
        ("--hop_length 160", "--hop_length"),
        ("--audio_temporal_ratio 3", "--audio_temporal_ratio"),
        ("--video_mask_ratio 1", "--video_mask_ratio"),
        ("--audio_mask_ratio 0", "--audio_mask_ratio"),
        ("--encoder 50,2,4", "--encoder"),
        ("--decoder huge", "--decoder"),
        ("--teacher_view local --local_views 0", "--local_views"),
        ("--teacher_view local --audio_local_views 0", "--audio_local_views"),
        ("--local_views 0 --audio_local_views 1 --audio_temporal_ratio 3", "--audio_temporal"),
        ("--time_scale 1.5 0.6", "--time_scale"),
        ("--n_fft 32768", "--n_fft"),
        ("--n_fft 1023", "--n_fft must be even"),
    ],
)
def test_bad_flags_are_named(flags, message):
    with pytest.raises(UserError, match=message):
        parse("--preset", "paper", *flags.split())


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--batch_size 64 --gradient_accumulation_steps 4", ""),
        ("--batch_size 16", ""),
        ("--batch_size 16 --gradient_accumulation_steps 2", "--mmd_group"),
        ("--epochs 20", "--warmup_epochs"),
        ("--epochs 20 --warmup_epochs 2 --variant MAS", "--audio_temp_epochs"),
    ],
)
def test_doubtful_flags_are_named(flags, warning, capsys):
    warn_of_flags(parse("--preset", "paper", *flags.split()))
    said = capsys.readouterr().err
    assert warning in said if warning else not said


def test_training_flags_say_that_evaluation_ignores_them(tmp_path):
    torch.save({}, tmp_path / "a.pt")
    flags = ["--shuffle_pairs", "--clips_per_video", 2, "--transcode"]
    notes = parse("--mode", "eval", "--checkpoint", tmp_path / "a.pt", *flags)._flags.notes
    assert sorted(note.split()[0] for note in notes) == ["--clips_per_video", "--shuffle_pairs"]
