"""Sound files in the usual formats, and the views that a file is scored on."""

import av
import numpy as np
import pytest

from common.data.files import PathList
from common.data.video import write_video
from common.errors import Unreadable
from common.methods.xkd.media import Sounds, Views, modalities_in
from tests.methods.xkd.helpers import parse, write_sound


def sweep(times):
    """A tone whose phase gives away any error in time."""
    return 0.5 * np.sin(2 * np.pi * (200 * times + 4 * times**2))


@pytest.mark.parametrize("seconds", [2, pytest.param(31, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "name, rate, channels", [("a.wav", 44100, 2), ("a.flac", 11025, 1), ("a.mp3", 22050, 1)]
)
def test_any_format_and_rate_gives_the_same_samples(tmp_path, name, rate, channels, seconds):
    write_sound(tmp_path / name, sweep(np.arange(seconds * rate) / rate), rate, channels)
    sounds = Sounds(PathList([tmp_path / name]), samples=8000, rate=8000)
    clips = sounds.read(0, [0, 0.5, 1])
    for clip, start in zip(clips, [0, (seconds - 1) / 2, seconds - 1], strict=True):
        assert np.abs(clip - sweep(start + np.arange(8000) / 8000))[200:-200].max() < 0.1
    assert np.array_equal(sounds.read(0, [0.5])[0], clips[1]), "whether it was kept or not"
    assert modalities_in(tmp_path / name) == ["audio"]


def test_a_short_sound_ends_in_zeros(tmp_path):
    write_sound(tmp_path / "a.wav", np.full(100, 0.5), 8000)
    for clip in Sounds(PathList([tmp_path / "a.wav"]), 300, 8000).read(0, [0, 1]):
        assert clip == pytest.approx([0.5] * 100 + [0] * 200, abs=1e-4)


def test_files_without_sound_are_named(tmp_path):
    write_video(tmp_path / "silent.mp4", np.zeros((2, 16, 16, 3), np.uint8), 4)
    (tmp_path / "text.wav").write_text("notes")
    (tmp_path / "empty.mp3").touch()
    with av.open(str(tmp_path / "header.wav"), "w") as container:
        container.add_stream("pcm_s16le", 8000, layout="mono")
        container.start_encoding()
    for path in [*tmp_path.iterdir(), tmp_path / "gone.wav"]:
        with pytest.raises(Unreadable, match=path.name):
            Sounds(PathList([path]), 300, 8000).read(0, [0])


@pytest.mark.parametrize("is_upright", [False, True])
def test_views_span_the_video_in_time_and_along_its_long_side(tmp_path, is_upright):
    """Red tells the second, and green the third of the long side."""
    frames = np.zeros((12, 16, 48, 3), np.uint8)
    frames[..., 0] = (100 * (np.arange(12) // 4))[:, None, None]
    frames[..., 1] = 100 * (np.arange(48) // 16)
    write_video(tmp_path / "a.mp4", frames.swapaxes(1, 2) if is_upright else frames, 4)
    flags = "--mode finetune --modality video --test_clips 3 --test_crops 3 --input_size 8"
    views = Views(PathList([tmp_path / "a.mp4"]), None, parse(*flags.split())).load(0)["views"]
    assert views.shape == (9, 3, 4, 8, 8)
    found = (views[:, :2].float().mean((2, 3, 4)) / 100).round().tolist()
    assert found == [[second, third] for second in range(3) for third in range(3)]
