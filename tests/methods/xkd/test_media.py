"""Cutting clips: from the file, from memory and from small copies; sound files; views."""

import fcntl
import shutil
from argparse import Namespace

import av
import numpy as np
import pytest
from scipy.io import wavfile

from common.data.files import list_files
from common.data.video import VIDEO_SUFFIXES, write_video
from common.data.video_index import index_videos
from common.errors import Unreadable
from common.methods.xkd import copies, media
from tests.data.test_video import BARS, CASES, FPS, RATE, clock_of, record, write_bt2020, write_grey
from tests.methods.xkd.helpers import parse, write_sound

# The memory, the seconds of a sound that is decoded whole, and --transcode.
WAYS = [(0, 0, False), (2**28, 6, False), (0, 0, True)]


def reader_of(paths, frames, samples, folder, **changes):
    args = parse("--cache_dir", folder / "cache", "--max_bad_share", 1, "--crop_size", 32)
    vars(args).update({"video_fps": FPS, "audio_fps": RATE, "transcode": False} | changes)
    args.clip_duration, args.audio_clip_duration = frames / args.video_fps, samples / RATE
    videos = index_videos(paths, args)
    clips = media.Clips(videos.paths, media.MODALITIES, args, videos)
    clips.use_copies()
    return clips


def pieces(folder):
    return sorted(folder.glob("cache/copies/*/*/*/*"))


def read(clips, index, place):
    return clips.pictures(index, place), clips.sound(index, place)


def sounds_of(path, places):
    """Clips of 8000 samples."""
    clips = media.Clips([path], ["audio"], parse())
    return [clips.sound(0, place) for place in places]


def flash_and_beep(frames, wave):
    """When each begins, in seconds from the clip's start."""
    bright, loud = frames[:, -8:].mean((1, 2, 3)) > 128, np.abs(wave) > 0.2
    assert bright.any() and loud.any()
    return bright.argmax() / FPS, loud.argmax() / RATE


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_flash_and_a_beep_stay_within_one_frame(name, tmp_path, monkeypatch):
    path = record(tmp_path / name, **CASES[name])
    for memory, short, transcode in WAYS:
        monkeypatch.setattr(media, "MEMORY", memory)
        monkeypatch.setattr(media, "_SHORT", short)
        reader = reader_of([path], 2 * FPS, 2 * RATE, tmp_path, transcode=transcode)
        for place in (0.45, 0.73, 1):
            frames, wave = read(reader, 0, place)
            flash, beep = flash_and_beep(frames, wave)
            assert abs(flash - beep) <= 1.01 / FPS, (memory, transcode, place)
            middle = wave[round((beep + 0.1) * RATE) :][:3200]
            assert middle.std() == pytest.approx(0.5 / 2**0.5, rel=0.05)  # unit gain in any layout


def test_a_short_clip_loops_its_frames_and_pads_its_sound(tmp_path, monkeypatch):
    path = record(tmp_path / "a.mp4")
    for memory, short, transcode in WAYS:
        monkeypatch.setattr(media, "MEMORY", memory)
        monkeypatch.setattr(media, "_SHORT", short)
        reader = reader_of([path], 14, 7 * RATE, tmp_path, video_fps=2, transcode=transcode)
        frames, wave = read(reader, 0, 0.9)
        assert clock_of(frames) == pytest.approx(np.arange(14) / 2 % 4, abs=0.09)
        assert len(wave) == 7 * RATE and wave[: 4 * RATE].any() and not wave[65000:].any()


def test_the_shorter_window_lies_inside_the_longer(tmp_path):
    reader = reader_of([record(tmp_path / "a.mp4")], 75, 2 * RATE, tmp_path)
    for place in (0.5, 1):  # the picture is a second longer
        flash, beep = flash_and_beep(*read(reader, 0, place))
        assert flash - beep == pytest.approx(place, abs=1 / FPS)


def test_a_copy_follows_its_videos_bytes_and_not_its_place(tmp_path):
    def level(name):
        reader = reader_of([tmp_path / name], 2, 100, tmp_path, transcode=True)
        return round(read(reader, 0, 0)[0].mean(), -1), len(pieces(tmp_path))

    write_grey(tmp_path / "a.mp4", 50)
    assert level("a.mp4") == (50, 2)
    (tmp_path / "a.mp4").rename(tmp_path / "b.mp4")
    assert level("b.mp4") == (50, 2)
    write_grey(tmp_path / "b.mp4", 150)
    assert level("b.mp4") == (150, 4)


def test_a_copy_of_hdr_has_ordinary_colours(tmp_path):
    path = write_bt2020(tmp_path / "a.mov", "hlg")
    args = parse("--cache_dir", tmp_path / "cache", "--crop_size", 32, "--transcode")
    clips = media.Clips([path], ["video"], args, index_videos([path], args, need_sound=False))
    assert clips.use_copies()
    assert np.abs(clips.pictures(0, 0)[0, 16, 8::16] - BARS).max() <= 6


def test_a_copy_has_the_originals_clips_across_its_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "_FRAMES", 4)
    monkeypatch.setattr(copies, "_SECONDS", 1)
    frames = [np.full((32, 43, 3), (10 * number, 100, 200), np.uint8) for number in range(20)]
    write_video(
        tmp_path / "a.mp4", frames, 5, sweep(np.arange(4 * RATE) / RATE), sound_codec="flac"
    )
    plain, copied = (
        reader_of([tmp_path / "a.mp4"], 10, 2 * RATE, tmp_path, video_fps=5, transcode=transcode)
        for transcode in (False, True)
    )
    for place in (0, 0.32, 0.41, 0.92):  # between a copy's frames too
        (frames, wave), (exact, true) = read(copied, 0, place), read(plain, 0, place)
        assert np.abs(frames - exact.astype(int)).max() <= 2
        assert wave.dtype == np.float32 and np.abs(wave - true).max() < 2e-4


def test_a_clip_may_span_a_change_of_shape(tmp_path, monkeypatch):
    def read_frames(path, times, side):
        return np.full((len(times), side, 48 if times[0] else 40, 3), 70, np.uint8)

    write_grey(tmp_path / "a.mp4", 50)
    reader = reader_of([tmp_path / "a.mp4"], 30, 100, tmp_path, transcode=True)
    monkeypatch.setattr(copies, "_FRAMES", 2)
    monkeypatch.setattr(media.video, "read_frames", read_frames)
    assert np.array_equal(reader.pictures(0, 0), np.full((30, 32, 40, 3), 70))


def test_a_copy_that_is_damaged_or_cannot_be_written_changes_no_sample(
    tmp_path, capsys, monkeypatch
):
    def sample():
        return b"".join(part.tobytes() for part in read(reader, 0, 0.5))

    monkeypatch.setattr("common.log._warned", {})
    write_grey(tmp_path / "a.mp4", 50)
    reader = reader_of([tmp_path / "a.mp4"], 2, 100, tmp_path, transcode=True)
    first, whole = sample(), {file: file.read_bytes() for file in pieces(tmp_path)}
    for damage in (lambda x: b"", lambda x: x[:-1], lambda x: x[:-9] + bytes([x[-9] ^ 1]) + x[-8:]):
        for file, data in whole.items():
            file.write_bytes(damage(data))
        assert sample() == first and all(file.read_bytes() == whole[file] for file in whole)
    with monkeypatch.context() as patch:
        patch.setattr(media.video, "av", None)  # nothing can be decoded, so the copy is read
        assert sample() == first

    shutil.rmtree(tmp_path / "cache/copies")
    (tmp_path / "cache/copies").write_text("a file")
    assert sample() == first and "Set --cache_dir" in capsys.readouterr().err


@pytest.mark.slow
def test_copies_are_the_default_where_they_pay_and_fit(tmp_path, monkeypatch, capsys):
    def reader(free=1e12, frames=FPS, **changes):
        monkeypatch.setattr(shutil, "disk_usage", lambda folder: Namespace(free=free))
        return reader_of([path], frames, 100, tmp_path, **{"transcode": None} | changes)

    path = tmp_path / "a.mp4"
    write_video(path, np.zeros((8, 32, 32, 3), np.uint8), 2, np.ones(4 * RATE), sound_codec="flac")
    assert not reader().copies, "it is kept in memory"
    monkeypatch.setattr(media, "MEMORY", 0)
    assert reader(epochs=9).copies and not reader(epochs=7).copies, "an epoch reads a quarter"
    assert reader(epochs=1, clips_per_video=9).copies and not reader(transcode=False).copies
    size = 4 * (FPS * 32**2 + 2 * RATE)
    assert reader(2.1 * size).copies and not reader(1.9 * size).copies
    assert "training on the originals" in capsys.readouterr().out.splitlines()[-1]
    read(reader(0, transcode=True), 0, 0)
    assert reader(0).copies, "those that are there need no room"
    shutil.rmtree(tmp_path / "cache/copies")
    (tmp_path / "cache/copies").write_text("a file")
    assert not reader().copies


def test_copies_of_other_code_are_removed_unless_a_job_uses_them(tmp_path):
    write_grey(tmp_path / "a.mp4", 50)
    older, used, users = (tmp_path / "cache/copies" / (digit * 16) for digit in "012")
    for folder in (older, used, users):
        (folder / "01").mkdir(parents=True)
    (older / "copies.lock").touch()
    with (used / "copies.lock").open("w+") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        reader = reader_of([tmp_path / "a.mp4"], 2, 100, tmp_path, transcode=True)
    assert users.exists() and used.exists() and not older.exists()
    with (reader.copies.home / "copies.lock").open("r+") as lock, pytest.raises(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


@pytest.mark.slow
def test_every_real_talker_gives_the_clip_of_the_upright_one(real_data, tmp_path):
    paths = list_files(real_data / "video_formats", VIDEO_SUFFIXES, "")
    reader = reader_of(paths, 16, 2 * RATE, tmp_path, video_fps=8)
    assert len(reader.videos) == 8
    reader.keeps_pictures = False
    clips = {path.name: read(reader, i, 0.5) for i, path in enumerate(reader.videos.paths)}
    assert all(frames.std() > 5 and wave.any() for frames, wave in clips.values())
    upright, speech = clips["talker_upright.mp4"]
    for name in (name for name in clips if name.startswith("talker")):
        frames, wave = clips[name]
        assert np.abs(frames - upright.astype(int)).mean() < 4, name
        match = np.correlate(wave, speech[800:-800])
        assert abs(match.argmax() - 800) < RATE / FPS, name
        assert wave.std() == pytest.approx(speech.std(), rel=0.1), name


def sweep(times):
    """A tone whose phase gives away any error in time."""
    return 0.5 * np.sin(2 * np.pi * (200 * times + 4 * times**2))


@pytest.mark.parametrize("seconds", [2, pytest.param(9, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "name, rate, channels", [("a.wav", 44100, 2), ("a.flac", 11025, 1), ("a.mp3", 22050, 1)]
)
def test_any_format_and_rate_gives_the_same_samples(tmp_path, name, rate, channels, seconds):
    write_sound(tmp_path / name, sweep(np.arange(seconds * rate) / rate), rate, channels)
    clips = sounds_of(tmp_path / name, [0, 0.5, 1])
    for clip, start in zip(clips, [0, (seconds - 1) / 2, seconds - 1], strict=True):
        assert np.abs(clip - sweep(start + np.arange(8000) / 8000))[200:-200].max() < 0.1
    assert media.modalities_in(tmp_path / name) == ["audio"]


@pytest.mark.parametrize("kind", ["f4", "f8"])
@pytest.mark.parametrize("scale, gain", [(1, 1), (5, 5), (2**15, 1), (2**23, 1), (2**31, 1)])
def test_floats_beyond_1_are_not_clipped_and_a_file_has_one_scale(tmp_path, kind, scale, gain):
    wave = sweep(np.arange(64000) / 8000) * np.repeat([1e-5, 1], 32000)
    stored = (scale * wave).astype(kind)
    stored[40000], stored[50000] = 1e12, np.nan
    wavfile.write(tmp_path / "a.wav", 8000, stored)
    quiet, loud = sounds_of(tmp_path / "a.wav", [0, 1])
    assert np.allclose(quiet, gain * wave[:8000]) and np.allclose(loud, gain * wave[-8000:])


def test_an_mp3_may_hold_what_is_no_sound_but_not_mostly(tmp_path):
    write_sound(path := tmp_path / "a.mp3", sweep(np.arange(32000) / 16000), 16000)
    clean, (expected,) = path.read_bytes(), sounds_of(path, [0])
    for tail in (clean, bytes(600), b"LYRICSBEGIN" + 150 * b"a" + b"000161LYRICS200"):
        path.write_bytes(clean + tail)
        first, *others = sounds_of(path, [0, 0.5, 1])
        assert np.array_equal(first, expected) and all(clip.std() > 0.3 for clip in others)


@pytest.mark.parametrize("name", ["a.mp3", "a.flac"])
@pytest.mark.parametrize("highest", [0, 255])
def test_a_sound_that_is_mostly_zeros_or_noise_is_refused(tmp_path, name, highest):
    write_sound(path := tmp_path / name, sweep(np.arange(5 * 44100) / 44100), 44100)
    data = np.fromfile(path, np.uint8)
    middle = data[len(data) // 6 : -len(data) // 8]
    middle[:] = np.random.default_rng(0).integers(highest + 1, size=len(middle))
    data.tofile(path)
    with pytest.raises(Unreadable, match="it is damaged"):
        sounds_of(path, [0, 0.5, 1])


def test_a_short_sound_ends_in_zeros(tmp_path):
    write_sound(tmp_path / "a.wav", np.full(100, 0.5), 8000)
    for clip in sounds_of(tmp_path / "a.wav", [0, 1]):
        assert clip == pytest.approx([0.5] * 100 + [0] * 7900, abs=1e-4)


def test_files_without_sound_are_named(tmp_path):
    write_video(tmp_path / "silent.mp4", np.zeros((2, 16, 16, 3), np.uint8), 4)
    (tmp_path / "text.wav").write_text("notes")
    (tmp_path / "empty.mp3").touch()
    with av.open(str(tmp_path / "header.wav"), "w") as container:
        container.add_stream("pcm_s16le", 8000, layout="mono")
        container.start_encoding()
    for path in [*tmp_path.iterdir(), tmp_path / "gone.wav"]:
        with pytest.raises(Unreadable, match=path.name):
            sounds_of(path, [0])


@pytest.mark.parametrize("is_upright", [False, True])
def test_views_span_the_video_in_time_and_along_its_long_side(tmp_path, is_upright):
    """Red tells the second, and green the third of the long side."""
    frames = np.zeros((12, 16, 48, 3), np.uint8)
    frames[..., 0] = (100 * (np.arange(12) // 4))[:, None, None]
    frames[..., 1] = 100 * (np.arange(48) // 16)
    write_video(tmp_path / "a.mp4", frames.swapaxes(1, 2) if is_upright else frames, 4)
    flags = "--mode finetune --modality video --test_clips 3 --test_crops 3 --input_size 8"
    args, paths = parse(*flags.split()), [tmp_path / "a.mp4"]
    views = media.Clips(paths, ["video"], args).load(0)["video"]
    indexed = media.Clips(paths, ["video"], args, index_videos(paths, args, need_sound=False))
    assert indexed.load(0)["video"].equal(views)
    assert views.shape == (9, 3, 4, 8, 8)
    found = (views[:, :2].float().mean((2, 3, 4)) / 100).round().tolist()
    assert found == [[second, third] for second in range(3) for third in range(3)]
