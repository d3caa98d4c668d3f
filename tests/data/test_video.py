"""Reading video and sound by timestamp, and the index of a folder."""

import itertools
import os
import shutil
import struct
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
from common.methods.xkd.sound import read_sound, read_span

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


def write_grey(path, level):
    """A second of one grey level. The level is the file's modification time too."""
    video.write_video(path, np.full((4, 32, 32, 3), level, np.uint8), 4, np.zeros(RATE))
    os.utime(path, (level, level))


def settings(tmp_path):
    args = Parser(None, "test", {"tiny": {}}, data_flags=[]).resolve(["--workers", "0"])
    args.cache_dir = tmp_path / "cache"
    return args


def clock_of(frames):
    return frames[:, :8].mean((1, 2, 3)) / 50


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


CORNERS = np.array([[40, 100], [160, 220]], np.uint8)
MATRICES = {  # a, b, c, d: the corners as shown
    (1, 0, 0, 1): [[40, 100], [160, 220]],
    (-1, 0, 0, 1): [[100, 40], [220, 160]],
    (1, 0, 0, -1): [[160, 220], [40, 100]],
    (-1, 0, 0, -1): [[220, 160], [100, 40]],
    (0, 1, -1, 0): [[160, 40], [220, 100]],  # a phone held upright
    (0, -1, 1, 0): [[100, 220], [40, 160]],
    (0, 1, 1, 0): [[40, 160], [100, 220]],
    (0, -1, -1, 0): [[220, 100], [160, 40]],
}


@pytest.mark.parametrize("matrix", MATRICES)
def test_every_display_matrix_is_applied(matrix, tmp_path):
    path = tmp_path / "a.mp4"
    video.write_video(path, [np.dstack([CORNERS.repeat(16, 0).repeat(32, 1)] * 3)] * 2, 4)
    data = bytearray(path.read_bytes())
    a, b, c, d = (value << 16 for value in matrix)
    struct.pack_into(">5i", data, data.index(b"tkhd") + 44, a, b, 0, c, d)
    path.write_bytes(data)
    frame = video.read_frames(path, [0.25])[0, :, :, 0]
    assert frame.shape == ((32, 64) if a else (64, 32))
    assert frame[[0, -1]][:, [0, -1]] == pytest.approx(np.array(MATRICES[matrix], int), abs=3)


TEXTS = {
    "notes.txt": b"a line of text\n" * 500,
    "notes.avi": "d\xe9j\xe0 vu\n".encode("latin-1") * 500,
    "utf16.mp4": "a line of text\n".encode("utf-16") * 500,
    "colours.mp4": b"\x1b[31mred\x1b[0m\n" * 500,
    "script.mp4": b"ffconcat version 1.0\nfile good.mp4\n",
    "playlist.ts": b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\ngood.mp4\n",
}


@pytest.mark.parametrize("name", TEXTS)
def test_text_is_neither_drawn_nor_followed(name, tmp_path):
    write_grey(tmp_path / "good.mp4", 50)
    (tmp_path / name).write_bytes(TEXTS[name])
    for read in (video.read_timeline, lambda path: video.read_frames(path, [0])):
        with pytest.raises(Unreadable, match=f"{name}.*a text file"):
            read(tmp_path / name)


@pytest.mark.parametrize("kind", ["jpeg", "png", "webp", "bmp"])
def test_a_still_image_is_refused(kind, tmp_path):
    Image.new("RGB", (32, 32)).save(tmp_path / "a.mp4", kind)
    with pytest.raises(Unreadable, match="a still image"):
        video.read_timeline(tmp_path / "a.mp4")


TONE = 0.4 * np.sin(2 * np.pi * 441 * np.arange(3 * RATE) / RATE)
NOISE = np.random.default_rng(0).uniform(-0.4, 0.4, 3 * RATE)
BURST = np.where(abs(np.arange(3 * RATE) / RATE - 1.5) < 0.1, -TONE, TONE)
RIGHT_CHANNELS = {  # beside TONE on the left: the right channel, and what is heard
    "antiphase": (-TONE, TONE),
    "unequal antiphase": (-0.8 * TONE, 0.9 * TONE),
    "unrelated": (NOISE, (TONE + NOISE) / 2),
    "silent": (0 * TONE, TONE / 2),
    "briefly opposed": (BURST, (TONE + BURST) / 2),
    "antiphase after a second": (np.r_[TONE[:RATE], -TONE[RATE:]], TONE),
}


@pytest.mark.parametrize("name", RIGHT_CHANNELS)
def test_every_window_mixes_stereo_alike(name, tmp_path):
    right, heard = RIGHT_CHANNELS[name]
    with av.open(str(tmp_path / "a.mov"), "w") as container:
        stream = container.add_stream("pcm_s16le", RATE, layout="stereo")
        block = av.AudioFrame.from_ndarray(np.array([TONE, right], "f4"), "fltp", "stereo")
        block.sample_rate, block.pts = RATE, 0
        container.mux(stream.encode(block) + stream.encode())
    for first, samples in ((0, 3 * RATE), (12_000, 8000), (23_000, 2000), (40_000, 100)):
        wave = read_sound(tmp_path / "a.mov", first / RATE, samples, RATE)
        assert np.abs(wave - heard[first : first + samples]).max() < 1e-3


@pytest.mark.parametrize("gains", [(1, -1, 0, 0, 0, 0), (0, 0, 0, 0, 1, -1), (1, 1, 0, 0, 0, 0)])
def test_surround_channels_do_not_cancel(gains, tmp_path):
    with av.open(str(tmp_path / "a.mov"), "w") as container:
        stream = container.add_stream("pcm_s16le", RATE, layout="5.1")
        block = av.AudioFrame.from_ndarray(np.outer(gains, TONE).astype("f4"), "fltp", "5.1")
        block.sample_rate, block.pts = RATE, 0
        container.mux(stream.encode(block) + stream.encode())
    assert np.abs(read_sound(tmp_path / "a.mov", 0, RATE, RATE) - TONE[:RATE] / 3).max() < 1e-3


def test_sound_in_a_program_stream_equals_a_plain_decode(tmp_path):
    path = record(tmp_path / "a.mpg", **CASES["mpeg2.mpg"])
    blocks = list(plainly_decoded(path, audio=0))
    plain = np.concatenate([block.to_ndarray()[0] for block in blocks]) / 2**15
    for first in range(110_000, 140_000, 7001):
        wave = read_sound(path, blocks[0].time + first / 48000, 20_000, 48000)
        assert np.abs(wave - plain[first : first + 20_000]).max() < 1e-3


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
    heard = read_sound(tmp_path / "http:a.mp4", 0.1, 4000, RATE)
    assert heard == pytest.approx(wave[1600:5600], abs=0.05)
    with pytest.raises(Unreadable, match="no sound"):
        read_sound(tmp_path / "a.gif", 0, 100, RATE)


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
    with pytest.raises(UserError, match=r"5 of 7 files .* --max_bad_share"):
        index_videos(sorted(folder.iterdir()), args)
    args.max_bad_share = 1
    assert list(index_videos(sorted(folder.iterdir()), args).paths) == [good]
    said = capsys.readouterr().err
    assert all(str(path) in said for path in folder.iterdir() if path != good)
    assert "cut.mp4 (it is cut off" in said and "silent.mp4: it has no sound" in said
    assert len(index_videos(sorted(folder.iterdir()), args, need_sound=False)) == 2
    good.unlink()
    with pytest.raises(UserError, match="6 of 6 files"):
        index_videos(sorted(folder.iterdir()), args)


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
            frames = video.read_frames(tmp_path / name, times, 16)
            wave = read_sound(tmp_path / name, times[1], 8000, 8000)
        except Unreadable:
            outcomes.add("refused")
        else:
            outcomes.add("read")
            assert len(frames) == 8 and min(frames.shape[1:3]) == 16 and np.abs(wave).max() <= 1
    assert "read" in outcomes


def overwrite_packets(path, chosen, **stream):
    """With noise, those whose numbers the slice picks."""
    data = np.fromfile(path, np.uint8)
    with av.open(str(path)) as container:
        places = [(packet.pos, packet.size) for packet in container.demux(**stream) if packet.size]
    for start, size in places[chosen]:
        data[start : start + size] = np.random.default_rng(start).integers(256, size=size)
    data.tofile(path)


def test_a_bad_packet_is_skipped_but_not_many(tmp_path):
    path, times = record(tmp_path / "a.mp4"), np.arange(4 * FPS) / FPS
    frames, wave = video.read_frames(path, times), read_sound(path, 2, RATE, RATE)
    overwrite_packets(path, slice(20, 21), video=0)
    overwrite_packets(path, slice(105, 106), audio=0)  # before the beep, which must not move
    assert clock_of(video.read_frames(path, times)) == pytest.approx(clock_of(frames), abs=0.2)
    assert np.abs(read_sound(path, 2, RATE, RATE) - wave).max() < 0.02

    overwrite_packets(path, slice(21, None), video=0)
    overwrite_packets(path, slice(21, None), audio=0)
    for read in (lambda: video.read_frames(path, times), lambda: read_sound(path, 2, RATE, RATE)):
        with pytest.raises(Unreadable, match="it is damaged"):
            read()


@pytest.mark.parametrize("name", ["a.webm", "a.avi", "a.aac"])
@pytest.mark.parametrize("highest", [0, 255])
def test_a_file_whose_demuxer_skips_most_of_it_is_refused(tmp_path, name, highest):
    rng = np.random.default_rng(0)
    with av.open(str(path := tmp_path / name), "w") as container:
        if name == "a.aac":
            stream = container.add_stream("aac", 48000, layout="mono")
            wave = rng.uniform(-0.5, 0.5, (1, 8 * 48000)).astype("f4")
            frames = [av.AudioFrame.from_ndarray(wave, "fltp", "mono")]
            frames[0].sample_rate = 48000
        else:
            codec = "libvpx" if name == "a.webm" else "mjpeg"
            stream = container.add_stream(codec, 25, width=64, height=48)
            stream.pix_fmt = "yuv420p" if name == "a.webm" else "yuvj420p"
            pixels = rng.integers(256, size=(50, 48, 64, 3), dtype=np.uint8)
            frames = [av.VideoFrame.from_ndarray(each, "rgb24") for each in pixels]
        for frame in [*frames, None]:
            container.mux(stream.encode(frame))
    read = read_span if name == "a.aac" else video.read_timeline
    read(path)
    data = np.fromfile(path, np.uint8)
    middle = data[len(data) // 6 : -len(data) // 8]
    middle[:] = rng.integers(highest + 1, size=len(middle))
    data.tofile(path)
    with pytest.raises(Unreadable, match="it is damaged"):
        read(path)


BARS = np.array([[200, 40, 40], [40, 160, 60], [50, 80, 200], [240] * 3, [128] * 3, [30] * 3])


def write_bt2020(path, curve):
    """BARS, 16 pixels wide, by the formulas of BT.2087 and BT.2100, with white at 203 nits."""
    mix = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]
    light, luma = (BARS / 255) ** 2.4 @ np.transpose(mix), [0.2627, 0.678, 0.0593]
    power = (light * 0.0203) ** (2610 / 16384)
    scene = light * 0.203 * (light * 0.203 @ luma)[:, None] ** (-1 / 6)
    upper = 0.17883277 * np.log((12 * scene - 0.28466892).clip(1e-9)) + 0.55991073
    code, signal = {
        "sdr": (14, light ** (1 / 2.4)),
        "pq": (16, ((3424 + 77216 * power) / (4096 + 76544 * power)) ** (2523 / 32)),
        "hlg": (18, np.where(scene < 1 / 12, (3 * scene) ** 0.5, upper)),
    }[curve]
    y = signal @ luma
    u, v = (signal[:, 2] - y) / 1.8814, (signal[:, 0] - y) / 1.4746
    planes = np.array([64 + 876 * y, 512 + 896 * u, 512 + 896 * v]).round().astype("<u2")
    frame = av.VideoFrame(96, 32, "yuv444p10le")
    for plane, row in zip(frame.planes, planes.repeat(16, 1), strict=True):
        plane.update(np.tile(np.resize(row, plane.line_size // 2), 32))
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 4, {"qp": "0"}, width=96, height=32)
        codec = stream.codec_context
        codec.pix_fmt, codec.color_trc = "yuv444p10le", code
        codec.color_primaries = codec.colorspace = 9
        for number in range(4):
            frame.pts = number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize("curve", ["hlg", "pq", "sdr"])
def test_hdr_and_bt2020_give_the_colours_of_an_ordinary_file(curve, tmp_path):
    path = write_bt2020(tmp_path / "a.mov", curve)
    assert np.abs(video.read_frames(path, [0.5])[0, 16, 8::16] - BARS).max() <= 3
    assert np.abs(video.read_frames(path, [0.5], 16)[0, 8, 4::8] - BARS).max() <= 3


def test_the_index_notices_changes(tmp_path, monkeypatch):
    folder, opened, read_timeline = tmp_path / "videos", [], video.read_timeline
    monkeypatch.setattr(video, "read_timeline", lambda p: opened.append(p) or read_timeline(p))
    args = settings(tmp_path)

    def look():
        opened.clear()
        state = torch.get_rng_state()
        videos = index_videos(sorted(folder.iterdir()), args)
        assert torch.get_rng_state().equal(state)  # or a model's weights would depend on the cache
        return [path.name for path in videos.paths], [path.name for path in opened]

    write_grey(folder / "a.mp4", 50)
    write_grey(folder / "b.mp4", 100)
    assert look() == (["a.mp4", "b.mp4"], ["a.mp4", "b.mp4"])
    assert look() == (["a.mp4", "b.mp4"], [])
    write_grey(folder / "b.mp4", 150)
    write_grey(folder / "c.mp4", 200)
    (folder / "a.mp4").unlink()
    assert look() == (["b.mp4", "c.mp4"], ["b.mp4", "c.mp4"])
    folder = shutil.copytree(folder, tmp_path / "moved", copy_function=shutil.copy)
    assert look() == (["b.mp4", "c.mp4"], [])
    for piece in args.cache_dir.glob("*.rows"):
        piece.write_text("damaged")
    assert look() == (["b.mp4", "c.mp4"], ["b.mp4", "c.mp4"])


def plainly_decoded(path, **stream):
    with av.open(str(path)) as container:
        for packet in container.demux(**stream):
            yield from packet.decode() if packet.size else []


@pytest.mark.slow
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
            wave = read_sound(path, first + second, rate, rate)
            level = plain[second * rate :][:rate].std()
            assert wave.std() == pytest.approx(level, rel=0.1), (path.name, second)


def test_every_real_talker_matches_the_upright_one(real_data):
    folder = real_data / "video_formats"
    talkers = sorted(folder.glob("talker_*"))
    assert len(talkers) == 7
    first = video.read_frames(folder / "talker_upright.mp4", np.arange(3) / FPS, 32)
    for path in talkers:
        times = video.frame_times(path)[0] + np.arange(3) / FPS
        assert np.abs(video.read_frames(path, times, 32) - first.astype(int)).mean() < 4, path.name


def test_the_same_frames_give_the_same_file(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(6, 24, 24, 3), dtype=np.uint8)
    for number in range(20):
        video.write_video(tmp_path / f"{number}.mp4", frames, 4, np.zeros(8000), 8000)
    assert len({path.read_bytes() for path in tmp_path.glob("*.mp4")}) == 1


def test_a_title_need_not_be_utf8(tmp_path):
    video.write_video(path := tmp_path / "a.mp4", np.zeros((2, 32, 32, 3), np.uint8), 4)
    assert b"Lavf" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"L\xe9\xfff"))
    assert len(video.frame_times(path)) == 2
