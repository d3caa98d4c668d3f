"""Any window of frames equals a plain decode from the start, in any codec and container."""

import zlib
from fractions import Fraction

import av
import numpy as np
import pytest

from common.data import video
from common.errors import Unreadable

FRAMES = 50
TIME_BASE = Fraction(1, 25)
X264 = "keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0:b-pyramid=normal"
X265 = "keyint=12:min-keyint=12:bframes=3:b-adapt=0:log-level=none:pools=none:frame-threads=1"
ALT_REFS = {"g": "24", "auto-alt-ref": "1", "lag-in-frames": "16", "cpu-used": "4"}
CODECS = {
    "h264": ("libx264", {"x264-params": X264}),
    "h264_open": ("libx264", {"x264-params": X264 + ":open-gop=1"}),
    "h264_refresh": ("libx264", {"x264-params": "keyint=12:intra-refresh=1:bframes=0"}),
    "h264_interlaced": ("libx264", {"x264-params": X264 + ":interlaced=1"}),
    "hevc": ("libx265", {"x265-params": X265}),
    "hevc_layers": ("libx265", {"x265-params": X265 + ":temporal-layers=3"}),
    "mpeg4": ("mpeg4", {"g": "12", "bf": "2"}),
    "mpeg4_simple": ("mpeg4", {"g": "12"}),
    "mpeg1": ("mpeg1video", {"g": "12", "bf": "2"}),
    "mpeg2": ("mpeg2video", {"g": "12", "bf": "2"}),
    "mpeg2_simple": ("mpeg2video", {"g": "12"}),
    "vp8": ("libvpx", ALT_REFS),
    "vp9": ("libvpx-vp9", ALT_REFS),
    "av1": ("libsvtav1", {"g": "24", "preset": "10", "svtav1-params": "lp=1"}),
}
PIXELS = {"mjpeg": "yuvj420p", "gif": "rgb8", "prores": "yuv422p10le", "qtrle": "rgb24"}
PIXELS["huffyuv"] = "yuv422p"
NOT_CODED = bytes.fromhex("000001b6504f")  # an MPEG-4 P-frame without a picture, at 25 a second


def pictures(seed):
    """A drifting pattern with a growing bar, so that no two frames are alike."""
    rng = np.random.default_rng(seed)
    block = rng.choice([4, 8, 32])  # from several packs for a frame to several frames in a pack
    pattern = rng.integers(256, size=(40, 64, 3), dtype=np.uint8).repeat(block, 0).repeat(block, 1)
    for number in range(FRAMES):
        pixels = pattern[:64, number : number + 64].copy()
        pixels[:8, : number + 1] = 5 * number
        frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
        frame.pts, frame.time_base = number, TIME_BASE
        yield frame


def encode(path, seed, edit=None):
    """The file's stem names its codec. `edit` changes the list of packets."""
    codec, options = CODECS.get(path.stem, (path.stem, {"g": "12"}))
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, {"threads": "1", **options})
        stream.width = stream.height = 64
        stream.pix_fmt = PIXELS.get(codec, "yuv420p")
        packets = [packet for frame in pictures(seed) for packet in stream.encode(frame)]
        packets += stream.encode()
        for packet in edit(packets) if edit else packets:
            packet.stream = stream
            container.mux(packet)
    return path


def numbered(contents):
    """Packets from (bytes, is_keyframe), timed in the order stored."""
    for number, (data, is_keyframe) in enumerate(contents):
        packet = av.Packet(data)
        packet.pts = packet.dts = number
        packet.time_base, packet.is_keyframe, packet.duration = TIME_BASE, is_keyframe, 1
        yield packet


def stored_order(packets):
    return numbered((bytes(packet), packet.is_keyframe) for packet in packets)


def as_divx(packets):
    """(bytes, is_keyframe), where the encoder's name says that B-frames are packed."""
    contents = [(bytes(packet), packet.is_keyframe) for packet in packets]
    picture = b"\0\0\1\xb6"
    first = contents[0][0].replace(picture, b"\0\0\1\xb2DivX503b1393p" + picture, 1)
    return [(first, True), *contents[1:]]


def packed(packets):
    """A B-frame shares the packet of the frame stored before it, and a filler makes up for it."""
    groups = []
    for number, content in enumerate(as_divx(packets)):
        if number and packets[number].pts < max(packet.pts for packet in packets[:number]):
            groups[-1].append(content)
        else:
            groups.append([content])
    contents = []
    for (data, is_keyframe), *b_frames in groups:
        if b_frames:
            contents += [(data + b_frames[0][0], is_keyframe), *b_frames[1:]]
            data = NOT_CODED
        contents.append((data, is_keyframe))
    return numbered(contents)


def fillers(packets):
    contents = as_divx(packets)
    for place, data in ((40, NOT_CODED), (30, NOT_CODED), (17, b"\x7f"), (5, b"\x7f")):
        contents.insert(place, (data, True))
    return numbered(contents)


def all_called_keyframes(packets):
    for packet in packets:
        packet.is_keyframe = True
    return packets


def cut_at_keyframe(packets):
    return packets[[n for n, packet in enumerate(packets) if packet.is_keyframe][1] :]


def cut_anywhere(packets):
    return packets[5:]


def edit_list(packets):
    for packet in packets:
        packet.pts -= 5
        packet.dts -= 5
    return packets


def crowded(packets):
    """Some frames come a millisecond after the one before, or at the very same time."""
    for packet in packets:
        packet.pts = packet.dts = 40 * packet.pts - {5: 39, 20: 40}.get(packet.pts, 0)
        packet.time_base = Fraction(1, 1000)
    return packets


QUICK = [("h264_open.mp4", None), ("mpeg4.avi", packed), ("mpeg2.mpg", None)]
PLAIN = """
    h264.mp4 h264.mkv h264.ts h264.avi h264.flv h264.mpg h264_open.mkv h264_open.ts h264_open.avi
    h264_open.mpg h264_refresh.mp4 h264_interlaced.ts hevc.mp4 hevc.ts hevc_layers.mkv mpeg4.avi
    mpeg4.mp4 mpeg4.ts mpeg4.wmv mpeg4_simple.avi mpeg1.mpg mpeg1.ts mpeg2.ts mpeg2.avi mpeg2.m2v
    mpeg2_simple.mpg vp8.webm vp8.ogg vp9.webm vp9.mp4 av1.mp4 av1.mkv mjpeg.avi gif.gif prores.mov
    qtrle.mov ffv1.mkv huffyuv.avi h263p.avi flv.flv msmpeg4.avi wmv2.wmv
"""
EDITED = {
    packed: "mpeg4.mkv",
    fillers: "mpeg4_simple.avi mpeg4.avi",
    stored_order: "h264.mp4 h264_open.mkv",
    all_called_keyframes: "h264.mp4 mpeg4.avi vp9.webm",
    cut_at_keyframe: "h264_open.mp4 hevc.mkv mpeg2.mpg mpeg4.avi",
    cut_anywhere: "h264.ts mpeg2.ts",
    edit_list: "h264.mp4 hevc.mp4",
    crowded: "vp9.webm",
}
SLOW = [(name, None) for name in PLAIN.split()]
SLOW += [(name, edit) for edit, names in EDITED.items() for name in names.split()]


def plain_decode(path):
    with av.open(str(path)) as container:
        if path.name == "screencast_theora.ogg":  # PyAV takes its empty packets for the end
            packets = (packet for packet in container.demux(video=0) if packet.size)
            frames = (frame for packet in packets for frame in packet.decode())
        else:
            frames = container.decode(video=0)
        for frame in frames:
            yield np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))


def check_every_start(path, seed):
    plain = np.stack(list(plain_decode(path)))
    times = video.frame_times(path)
    assert len(times) == len(plain)
    rng = np.random.default_rng(seed)
    for start in range(len(plain)):
        window = slice(start, start + rng.integers(1, 16), rng.integers(1, 5))
        between = rng.choice([0, 0.01]) * (np.diff(times).min() > 0.02)
        frames = video.read_frames(path, times[window] + between)
        is_same = np.array_equal(frames, plain[window])
        assert is_same, window


@pytest.mark.parametrize(
    "name, edit", QUICK + [pytest.param(*case, marks=pytest.mark.slow) for case in SLOW]
)
def test_every_window_equals_a_plain_decode(name, edit, tmp_path):
    seed = sum(name.encode())
    check_every_start(encode(tmp_path / name, seed, edit), seed)


@pytest.mark.slow
def test_windows_of_real_files_equal_a_plain_decode(real_data):
    rng = np.random.default_rng(0)
    for path in sorted((real_data / "video_formats").iterdir()):
        plain = [zlib.crc32(frame.copy()) for frame in plain_decode(path)]
        times = video.frame_times(path)
        assert len(times) == len(plain), path.name
        for start in rng.integers(len(plain), size=3):
            window = slice(start, start + 6, 2)
            frames = video.read_frames(path, times[window])
            assert [zlib.crc32(frame.copy()) for frame in frames] == plain[window], path.name


def test_a_late_window_decodes_little(tmp_path, monkeypatch):
    path, fed = encode(tmp_path / "h264_open.mp4", 0), []
    times, plain = video.frame_times(path), video.decode

    def decode(stream, packets, wanted):
        return plain(stream, (fed.append(p) or p for p in packets), wanted)

    monkeypatch.setattr(video, "decode", decode)
    video.read_frames(path, times[38:40])
    assert 0 < len(fed) <= 12


def test_joined_files_are_refused(tmp_path):
    path = encode(tmp_path / "h264.ts", 0)
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(Unreadable, match="clock runs backwards"):
        video.frame_times(path)
