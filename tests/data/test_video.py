"""Reading video and sound by timestamp, and the index of a folder."""

import itertools
import os
import shutil
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from common.cli import Parser
from common.data import video
from common.data.video_index import index_videos
from common.errors import Unreadable, UserError
from common.methods.xkd import data as av_clips
from common.methods.xkd.data import ClipReader
from common.methods.xkd.splits import _read_splits

FPS, RATE, EVENT = 25, 16000, 2.6  # a flash and a beep begin EVENT seconds into each file


def record(
    path, codecs=("libx264", "aac"), start=0, late=0, layout="mono", times=None, turn=0, gap=None
):
    """Four seconds from `start`, with sound from `late` seconds on and none during `gap`.

    The top of a frame shows its time, as a grey level of 50 a second. The bottom flashes. Noise
    between them gives the codec work to do.
    """
    options = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    with av.open(str(path), "w", options=options) as container:
        options = {"g": "30", "bf": "2", "threads": "1"}
        options |= {"cpu-used": "8", "deadline": "realtime"} if "vpx" in codecs[0] else {}
        pictures = container.add_stream(codecs[0], FPS, options)
        pictures.width, pictures.height, pictures.bit_rate = 64, 32, 400_000
        if turn:
            pictures.set_display_rotation(turn)
        sound = container.add_stream(codecs[1], 48000, {"strict": "-2"}, layout=layout)
        clock = np.arange(4 * 48000) / 48000
        wave = 0.5 * np.sin(2 * np.pi * 440 * clock) * (clock >= EVENT) * (clock < EVENT + 0.4)
        packets = []
        for time in np.arange(4 * FPS) / FPS if times is None else times:
            pixels = np.full((32, 64, 3), 255 * (EVENT <= time < EVENT + 0.4), np.uint8)
            pixels[:16] = round(50 * time)
            pixels[12:20] = np.random.default_rng(round(time * FPS)).integers(256, size=(8, 64, 1))
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = round((start + time) * FPS), Fraction(1, FPS)
            packets += pictures.encode(frame)
        planes = np.tile(wave[round(late * 48000) :], (sound.layout.nb_channels, 1))
        block = av.AudioFrame.from_ndarray(planes.astype("f4"), "fltp", layout)
        block.sample_rate, block.time_base = 48000, Fraction(1, 48000)
        block.pts = round((start + late) * 48000)
        heard = sound.encode(block) + sound.encode()
        if gap:
            heard = [p for p in heard if not gap[0] < p.pts * p.time_base < gap[1]]
        packets += pictures.encode() + heard
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path


def settings(tmp_path, **changes):
    parser = Parser(None, "test", {"tiny": {}}, data_flags=["data_dir"])
    av_clips.add_data_flags(parser)
    parser.set_defaults(cache_dir=tmp_path / "cache", workers=0, val_share=0.25, crop_size=32)
    parser.set_defaults(**{"video_fps": FPS, "audio_fps": RATE} | changes)
    return parser.resolve([])


def clock_of(frames):
    return frames[:, :8].mean((1, 2, 3)) / 50


def flash_and_beep(frames, wave):
    """When each begins, in seconds from the clip's start."""
    bright, loud = frames[:, -8:].mean((1, 2, 3)) > 128, np.abs(wave) > 0.2
    assert bright.any() and loud.any()
    return bright.argmax() / FPS, loud.argmax() / RATE


CASES = {
    "plain.mp4": {},
    "starts_at_2s.mp4": {"start": 2},
    "starts_at_2s.ts": {"start": 2},
    "starts_at_2s.mkv": {"start": 2},
    "late_sound.mp4": {"late": 0.7},
    "gap_in_sound.mkv": {"gap": (2.0, 2.4)},
    "vp9_opus.webm": {"codecs": ("libvpx-vp9", "libopus")},
    "vp8_vorbis.ogg": {"codecs": ("libvpx", "vorbis"), "layout": "stereo"},
    "starts_at_2s.ogg": {"codecs": ("libvpx", "libopus"), "start": 2},
    "late_sound.ogg": {"codecs": ("libvpx", "vorbis"), "layout": "stereo", "late": 0.7},
    "mpeg2.mpg": {"codecs": ("mpeg2video", "mp2")},
    "mpeg4.avi": {"codecs": ("mpeg4", "pcm_s16le")},
    "hevc.mov": {"codecs": ("libx265", "aac")},
    "h264.avi": {"codecs": ("libx264", "pcm_s16le")},
    "variable_rate.mp4": {"times": [0, 0.04, 1, 1.6, 2.6, 2.64, 3, 3.04, 3.96]},
    "stereo.mp4": {"layout": "stereo"},
    "surround.mkv": {"codecs": ("libx264", "flac"), "layout": "5.1"},
}


@pytest.mark.parametrize("name", CASES)
def test_a_flash_and_a_beep_stay_within_one_frame(name, tmp_path, monkeypatch):
    path = record(tmp_path / name, **CASES[name])
    for memory, transcode in ((0, False), (2**28, False), (0, True)):
        monkeypatch.setattr(av_clips, "_MEMORY", memory)
        args = settings(tmp_path, transcode=transcode)
        reader = ClipReader(index_videos(path, "--input", args), 2 * FPS, 2 * RATE, args)
        for place in (0.45, 0.73, 1):
            frames, wave = reader.read(0, place)
            flash, beep = flash_and_beep(frames, wave)
            assert abs(flash - beep) <= 1.01 / FPS, (memory, transcode, place)
            middle = wave[round((beep + 0.1) * RATE) :][:3200]
            assert middle.std() == pytest.approx(0.5 / 2**0.5, rel=0.05)  # unit gain in any layout


@pytest.mark.parametrize("name", [name for name in CASES if "times" not in CASES[name]])
def test_seeking_gives_the_frames_of_a_plain_decode(name, tmp_path):
    path = record(tmp_path / name, **CASES[name])
    with av.open(str(path)) as container:
        plain = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    times = video.frame_times(path)
    assert len(times) == len(plain) == 4 * FPS
    for chosen in ([0], [99], [29, 30, 31], [61, 5, 5, 88], range(33, 90, 3)):
        assert np.array_equal(video.read_frames(path, times[chosen]), plain[chosen]), chosen


def test_a_variable_rate_gives_the_frame_on_screen(tmp_path):
    path = record(tmp_path / "a.mp4", times=[0, 1, 1.6, 3, 3.96])
    frames = video.read_frames(path, [-5, 0.99, 1, 1.5, 2.9, 3, 50])
    assert clock_of(frames) == pytest.approx([0, 0, 1, 1, 1.6, 3, 3.96], abs=0.05)


@given(st.lists(st.integers(0, 99), min_size=1, unique=True), st.integers(-5, 105))
def test_on_screen_is_the_last_frame_shown(shown, time):
    shown = sorted(shown)
    expected = max([t for t in shown if t <= time], default=shown[0])
    assert shown[video.on_screen(np.array(shown), [time])[0]] == expected


@pytest.mark.parametrize("turn", [90, 180, -90])
def test_rotation_is_applied(turn, tmp_path):
    stored = video.read_frames(record(tmp_path / "a.mp4"), [EVENT], short_side=16)
    shown = video.read_frames(record(tmp_path / "b.mp4", turn=turn), [EVENT], short_side=16)
    assert stored.shape == (1, 16, 32, 3)
    assert np.array_equal(shown, np.rot90(stored, turn // 90, axes=(1, 2)))


def test_a_short_clip_loops_its_frames_and_pads_its_sound(tmp_path, monkeypatch):
    path = record(tmp_path / "a.mp4")
    for memory, transcode in ((0, False), (2**28, False), (0, True)):
        monkeypatch.setattr(av_clips, "_MEMORY", memory)
        args = settings(tmp_path, video_fps=2, transcode=transcode)
        frames, wave = ClipReader(index_videos(path, "", args), 14, 7 * RATE, args).read(0, 0.9)
        assert clock_of(frames) == pytest.approx(np.arange(14) / 2 % 4, abs=0.09)
        assert len(wave) == 7 * RATE and wave[: 4 * RATE].any() and not wave[65000:].any()


def test_the_shorter_window_lies_inside_the_longer(tmp_path):
    args = settings(tmp_path)
    reader = ClipReader(index_videos(record(tmp_path / "a.mp4"), "", args), 75, 2 * RATE, args)
    for inner in (0, 1):
        flash, beep = flash_and_beep(*reader.read(0, 1, inner))
        assert flash - beep == pytest.approx(inner, abs=1 / FPS)


def test_written_videos_and_gifs_read_back(tmp_path):
    frames = [np.full((15, 21, 3), 20 * i, np.uint8) for i in range(6)]  # odd sizes
    wave = 0.5 * np.sin(np.arange(9600) / 9)
    video.write_video(tmp_path / "http:a.mp4", frames, 10, wave)
    first, *rest = map(Image.fromarray, frames)
    first.save(tmp_path / "a.gif", save_all=True, append_images=rest, duration=100)
    for path in (tmp_path / "http:a.mp4", tmp_path / "a.gif"):
        times = video.frame_times(path)
        assert times == pytest.approx(np.arange(6) / 10)
        assert np.abs(video.read_frames(path, times) - np.array(frames, int)).max() <= 2
    heard = video.read_sound(tmp_path / "http:a.mp4", 0.1, 4000, RATE)
    assert heard == pytest.approx(wave[1600:5600], abs=0.05)
    with pytest.raises(Unreadable, match="no sound"):
        video.read_sound(tmp_path / "a.gif", 0, 100, RATE)


def test_bad_files_are_listed_and_left_out(tmp_path, capsys):
    folder = tmp_path / "videos"
    folder.mkdir()
    good = record(folder / "good.mp4")
    for suffix in (".mp4", ".mkv"):
        whole = record(tmp_path / f"whole{suffix}").read_bytes()
        (folder / f"cut{suffix}").write_bytes(whole[: len(whole) * 2 // 3])
    (folder / "empty.mp4").touch()
    (folder / "text.avi").write_text("not a video")
    (folder / "dangling.mp4").symlink_to(tmp_path / "nowhere")
    video.write_video(folder / "silent.mp4", np.zeros((4, 16, 16, 3), np.uint8), 4)
    args = settings(tmp_path)
    assert list(index_videos(folder, "--data_dir", args).paths) == [good]
    said = capsys.readouterr().err
    assert all(f"left out {path}" in said for path in folder.iterdir() if path != good)
    assert "cut.mp4: it is cut off" in said and "silent.mp4: it has no sound" in said
    assert len(index_videos(folder, "--input", args, need_sound=False)) == 2
    good.unlink()
    with pytest.raises(UserError, match="--data_dir: none of the 6 files"):
        index_videos(folder, "--data_dir", args)


@pytest.mark.parametrize("name", ["plain.mp4", "starts_at_2s.ts", "starts_at_2s.mkv", "mpeg4.avi"])
def test_damage_gives_a_clip_or_unreadable(name, tmp_path):
    whole = np.fromfile(record(tmp_path / name, **CASES[name]), np.uint8)
    rng, outcomes = np.random.default_rng(0), set()
    for trial in range(14):
        damaged = whole.copy()
        places = rng.integers(len(whole) if trial % 2 else 2000, size=3 ** (trial % 7))
        damaged[places] = rng.integers(256, size=len(places))
        damaged.tofile(tmp_path / name)
        try:
            times = video.frame_times(tmp_path / name)[0] + np.arange(8) / 2
            frames, wave = video.read_clip(tmp_path / name, times, 16, times[1], 8000, 8000)
        except Unreadable:
            outcomes.add("refused")
        else:
            outcomes.add("read")
            assert len(frames) == 8 and min(frames.shape[1:3]) == 16 and np.abs(wave).max() <= 1
    assert "read" in outcomes


def test_the_index_and_the_copies_notice_changes(tmp_path, monkeypatch):
    folder, opened, read_timeline = tmp_path / "videos", [], video.read_timeline
    monkeypatch.setattr(video, "read_timeline", lambda p: opened.append(p) or read_timeline(p))
    monkeypatch.setattr(av_clips, "_MEMORY", 0)
    args = settings(tmp_path, transcode=True)

    def write(name, level):
        frames = np.full((4, 32, 32, 3), level, np.uint8)
        video.write_video(folder / name, frames, 4, np.zeros(RATE))
        os.utime(folder / name, (level, level))

    def look():
        opened.clear()
        state = torch.get_rng_state()
        reader = ClipReader(index_videos(folder, "", args), 2, 100, args)
        assert torch.get_rng_state().equal(state)  # or a model's weights would depend on the cache
        levels = [round(reader.read(i, 0)[0].mean(), -1) for i in range(len(reader.videos))]
        return levels, [path.name for path in opened]

    write("a.mp4", 50)
    write("b.mp4", 100)
    assert look() == ([50, 100], ["a.mp4", "b.mp4"])
    assert look() == ([50, 100], [])
    write("b.mp4", 150)
    write("c.mp4", 200)
    (folder / "a.mp4").unlink()
    assert look() == ([150, 200], ["b.mp4", "c.mp4"])
    next(args.cache_dir.glob("index*")).write_text('{"cut')
    assert look() == ([150, 200], ["b.mp4", "c.mp4"])


@pytest.mark.parametrize(
    ("folders", "sizes", "classes"),
    [
        ([""], (3, 2), 0),
        (["cat", "dog/2024"], (8, 2), 2),
        (["", "cat", "dog"], (11, 4), 0),
        (["train/cat", "train/dog", "val/dog", "test/cat"], (10, 5), 2),
        (["Train", "Validation"], (5, 5), 0),
    ],
)
def test_folder_layouts(folders, sizes, classes, tmp_path):
    video.write_video(tmp_path / "a.mp4", np.zeros((2, 16, 16, 3), np.uint8), 4, np.zeros(8000))
    for folder in folders:
        (tmp_path / "set" / folder).mkdir(parents=True, exist_ok=True)
        for number in range(5):
            shutil.copy(tmp_path / "a.mp4", tmp_path / "set" / folder / f"{number}.MP4")
    train, val = _read_splits(tmp_path / "set", settings(tmp_path))
    assert (len(train), len(val)) == sizes and not set(train.paths) & set(val.paths)
    for split in (train, val):
        expected = [int("dog" in path.parts) if classes else -1 for path in split.paths]
        assert split.records["label"].tolist() == expected


def test_videos_beside_a_train_folder_are_named(tmp_path, capsys):
    root = tmp_path / "set"
    for name in ("train/a.mp4", "train/b.mp4", "train/c.mp4", "car/a.mp4", "loose.mp4"):
        video.write_video(root / name, np.zeros((2, 16, 16, 3), np.uint8), 4, np.zeros(8000))
    (root / "labels.csv").touch()
    _read_splits(root, settings(tmp_path))
    assert "these are not read: car, loose.mp4\n" in capsys.readouterr().err
    (root / "train").rename(root / "tram")
    assert sum(map(len, _read_splits(root, settings(tmp_path)))) == 5
    assert "not read" not in capsys.readouterr().err


def plainly_decoded(path, **stream):
    with av.open(str(path)) as container:
        for packet in container.demux(**stream):
            yield from packet.decode() if packet.size else []


def test_every_real_format_matches_a_plain_decode(real_data):
    paths = sorted((real_data / "video_formats").iterdir())
    assert len(paths) == 10
    for path in paths:
        *_, frame = itertools.islice(plainly_decoded(path, video=0), 20)
        plain = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
        assert np.array_equal(video.read_frames(path, [frame.time])[0], plain), path.name
        if path.stem in ("talker_no_audio", "talker_3_frames"):
            assert video.read_timeline(path).sound is None
            continue
        blocks, resampler = list(plainly_decoded(path, audio=0)), av.AudioResampler("fltp")
        planes = [part.to_ndarray() for block in blocks for part in resampler.resample(block)]
        rate = blocks[0].sample_rate
        plain = np.concatenate(planes, axis=1).mean(0)
        first = max(blocks[0].time, 0)  # FFmpeg puts the screencast's sound 4 s early
        for second in range(len(plain) // rate):
            wave = video.read_sound(path, first + second, rate, rate)
            level = plain[second * rate :][:rate].std()
            assert wave.std() == pytest.approx(level, rel=0.1), (path.name, second)


def test_every_real_talker_matches_the_upright_one(real_data, tmp_path):
    folder, args = real_data / "video_formats", settings(tmp_path, video_fps=8)
    talkers = sorted(folder.glob("talker_*"))
    assert len(talkers) == 7
    first = video.read_frames(folder / "talker_upright.mp4", np.arange(3) / FPS, 32)
    for path in talkers:
        times = video.frame_times(path)[0] + np.arange(3) / FPS
        assert np.abs(video.read_frames(path, times, 32) - first.astype(int)).mean() < 4, path.name

    videos = index_videos(folder, "--data_dir", args)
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


def test_the_same_frames_give_the_same_file(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(6, 24, 24, 3), dtype=np.uint8)
    for number in range(20):
        video.write_video(tmp_path / f"{number}.mp4", frames, 4, np.zeros(8000), 8000)
    assert len({path.read_bytes() for path in tmp_path.glob("*.mp4")}) == 1
