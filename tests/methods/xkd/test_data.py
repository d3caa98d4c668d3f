"""Cutting aligned clips: from the file, from memory, and from transcoded copies."""

import av
import numpy as np
import pytest
import torch

from common.data.files import list_files
from common.data.video import VIDEO_SUFFIXES
from common.data.video_index import index_videos
from common.methods.xkd import data
from common.methods.xkd.data import ClipReader
from tests.data.test_video import CASES, FPS, RATE, clock_of, record, write_grey
from tests.methods.xkd.helpers import settings


def flash_and_beep(frames, wave):
    """When each begins, in seconds from the clip's start."""
    bright, loud = frames[:, -8:].mean((1, 2, 3)) > 128, np.abs(wave) > 0.2
    assert bright.any() and loud.any()
    return bright.argmax() / FPS, loud.argmax() / RATE


@pytest.mark.parametrize("name", CASES)
def test_a_flash_and_a_beep_stay_within_one_frame(name, tmp_path, monkeypatch):
    path = record(tmp_path / name, **CASES[name])
    for memory, transcode in ((0, False), (2**28, False), (0, True)):
        monkeypatch.setattr(data, "_MEMORY", memory)
        args = settings(tmp_path, transcode=transcode)
        reader = ClipReader(index_videos([path], args), 2 * FPS, 2 * RATE, args)
        for place in (0.45, 0.73, 1):
            frames, wave = reader.read(0, place)
            flash, beep = flash_and_beep(frames, wave)
            assert abs(flash - beep) <= 1.01 / FPS, (memory, transcode, place)
            middle = wave[round((beep + 0.1) * RATE) :][:3200]
            assert middle.std() == pytest.approx(0.5 / 2**0.5, rel=0.05)  # unit gain in any layout


def test_a_short_clip_loops_its_frames_and_pads_its_sound(tmp_path, monkeypatch):
    path = record(tmp_path / "a.mp4")
    for memory, transcode in ((0, False), (2**28, False), (0, True)):
        monkeypatch.setattr(data, "_MEMORY", memory)
        args = settings(tmp_path, video_fps=2, transcode=transcode)
        frames, wave = ClipReader(index_videos([path], args), 14, 7 * RATE, args).read(0, 0.9)
        assert clock_of(frames) == pytest.approx(np.arange(14) / 2 % 4, abs=0.09)
        assert len(wave) == 7 * RATE and wave[: 4 * RATE].any() and not wave[65000:].any()


def test_the_shorter_window_lies_inside_the_longer(tmp_path):
    args = settings(tmp_path)
    reader = ClipReader(index_videos([record(tmp_path / "a.mp4")], args), 75, 2 * RATE, args)
    for inner in (0, 1):
        flash, beep = flash_and_beep(*reader.read(0, 1, inner))
        assert flash - beep == pytest.approx(inner, abs=1 / FPS)


def test_the_copies_notice_changes(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(data, "_MEMORY", 0)
    folder, args = tmp_path / "videos", settings(tmp_path, transcode=True)

    def levels():
        state = torch.get_rng_state()
        reader = ClipReader(index_videos(sorted(folder.iterdir()), args), 2, 100, args)
        assert torch.get_rng_state().equal(state)  # or a model's weights would depend on the cache
        return [round(reader.read(i, 0)[0].mean(), -1) for i in range(len(reader.videos))]

    write_grey(folder / "a.mp4", 50)
    write_grey(folder / "b.mp4", 100)
    assert levels() == [50, 100]
    assert levels() == [50, 100]
    write_grey(folder / "b.mp4", 150)
    write_grey(folder / "c.mp4", 200)
    (folder / "a.mp4").unlink()
    assert levels() == [150, 200]
    for file in args.cache_dir.glob("index-*/*.jsonl"):
        file.write_text('{"cut\n')
    assert levels() == [150, 200]
    assert "is damaged" in capsys.readouterr().err


def test_uncompressed_videos_that_differ_in_a_few_bytes_get_a_copy_each(tmp_path):
    paths = [tmp_path / f"{number}.avi" for number in range(18)]
    for number, path in enumerate(paths):
        pixels = np.zeros((96, 160, 3), np.uint8)
        pixels[40:48, 8 * number : 8 * number + 8] = 255
        with av.open(str(path), "w") as container:
            stream = container.add_stream("rawvideo", 4, width=160, height=96, pix_fmt="bgr24")
            for _ in range(4):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
    args = settings(tmp_path, transcode=True, video_fps=4, crop_size=96)
    reader = ClipReader(index_videos(paths, args, need_sound=False), 2, 0, args)
    squares = [reader.read(index, 0)[0].mean((0, 1, 3)).argmax() // 8 for index in range(18)]
    assert squares == list(range(18)) and len(list(args.cache_dir.rglob("*.mp4"))) == 18


def test_every_real_talker_gives_the_clip_of_the_upright_one(real_data, tmp_path):
    folder, args = real_data / "video_formats", settings(tmp_path, video_fps=8, max_bad_share=1)
    videos = index_videos(list_files(folder, VIDEO_SUFFIXES, ""), args)
    assert len(videos) == 8
    reader = ClipReader(videos, 16, 2 * RATE, args)
    reader.kept = None
    clips = {path.name: reader.read(i, 0.5) for i, path in enumerate(videos.paths)}
    assert all(frames.std() > 5 and wave.any() for frames, wave in clips.values())
    upright, speech = clips["talker_upright.mp4"]
    for name in (name for name in clips if name.startswith("talker")):
        frames, wave = clips[name]
        assert np.abs(frames - upright.astype(int)).mean() < 4, name
        match = np.correlate(wave, speech[800:-800])
        assert abs(match.argmax() - 800) < RATE / FPS, name
        assert wave.std() == pytest.approx(speech.std(), rel=0.1), name
