"""A file's sound: chosen by timestamp on the same clock as its frames, mixed to one channel, and
turned into log-mel spectrograms."""

import functools
import math
import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
import torch.nn.functional as F
from numpy.linalg import norm
from torch import Tensor

from common import errors, log, precision
from common.data.video import check_losses, demux, open_video, seconds, timed_packets

NORMALISATION = _MEAN, _STD = -5.3688107, 4.410007  # of log-mel values, over Kinetics-400
_HEADROOM = 16  # float samples may be so many times the full scale


def read_span(path: Path) -> tuple[float, float]:
    """Start and end, measured from the packets, since most headers misstate the length."""
    with open_video(path) as container:
        stream = container.streams.best("audio")
        start, end = math.inf, -math.inf
        for packet, first, last in timed_packets(container):
            if packet.stream is not stream or not stream.codec_context:
                continue
            start, end = min(start, first), max(end, last)
            is_whole = packet.duration == stream.codec_context.frame_size  # and so not yet cut
            if (is_whole or container.format.name == "mp3") and packet.has_sidedata("skip_samples"):
                # The encoder has filled up the last packet, and says by how many samples.
                padding = int.from_bytes(bytes(packet.get_sidedata("skip_samples"))[4:8], "little")
                end -= padding / stream.codec_context.rate
        if stream and stream.start_time is not None:  # what lies before it is the encoder's delay
            start = max(start, float(stream.start_time * stream.time_base))
    if end <= start:
        raise errors.Unreadable(path, "it has no sound")
    return start, end


def read_sound(path: str | Path, start: float, samples: int, rate: int) -> np.ndarray:
    """Mono float32 [samples] from time `start` on, with zeros where the file has no sound.

    It is the mean of the channels, but with every second one inverted where they cancel. That is
    decided for each whole second of the file's clock, so all windows agree on it.
    """
    wave, inverted = _mixes(path, start, samples, rate)
    for second in range(math.floor(start), math.ceil(start + samples / rate)):
        first = round((second - start) * rate)
        part = slice(max(first, 0), first + rate)
        if norm(inverted[part]) ** 2 > 2 * norm(wave[part]) ** 2:  # else one reading is enough
            whole_mean, whole_inverted = _mixes(path, second, rate, rate)
            if norm(whole_inverted) ** 2 > 10 * norm(whole_mean) ** 2:
                wave[part] = inverted[part]
    return wave.copy()  # a view would keep both mixes in memory


def _mixes(path: str | Path, start: float, samples: int, rate: int) -> np.ndarray:
    """[2, samples]: the mean of the channels, and that with every second one inverted."""
    margin = 0.2  # a decoder needs a few packets to settle, and a resampler looks ahead
    mixes, scale, limit = np.zeros((2, samples), np.float32), 1, 1
    for time, queue in _unbroken(_frames(path, start - margin, start + samples / rate + margin)):
        block = queue.read()
        if block.format.name in ("flt", "dbl"):  # stored as floats; lossy codecs give "fltp"
            scale, limit = _full_scale(path, os.stat(path).st_mtime_ns), _HEADROOM
        first = round((time - start) * rate)  # its place in `mixes`
        resampler = av.AudioResampler("fltp", block.layout, rate)
        parts = [part.to_ndarray() for part in resampler.resample(block) + resampler.resample(None)]
        if parts:
            planes = np.concatenate(parts, axis=1)[:, max(-first, 0) : max(samples - first, 0)]
            place = slice(max(first, 0), max(first, 0) + planes.shape[1])
            mixes[0, place] = planes.mean(0)  # at unit gain, unlike FFmpeg's float downmix
            # A right channel follows its left one, so the two get opposite signs.
            mixes[1, place] = (planes[::2].sum(0) - planes[1::2].sum(0)) / len(planes)
    return np.nan_to_num(mixes / scale).clip(-limit, limit)


@functools.lru_cache(2**16)
def _full_scale(path: str | Path, modified: int) -> int:
    """1, unless a file's floats are in the range of integers. Lone spikes do not count."""
    with open_video(path) as container:
        blocks = container.decode(container.streams.best("audio"))
        sizes = (np.sort(np.abs(np.nan_to_num(each.to_ndarray())), None) for each in blocks)
        peak = max(each[len(each) * 99 // 100] for each in sizes)
    if peak <= _HEADROOM:
        return 1
    bits = 16 if peak <= 2**16 else 24 if peak <= 2**24 else 32
    log.warn_once("floats", f"floats far beyond 1 are read as {bits}-bit samples, first in {path}")
    return 2 ** (bits - 1)


def _frames(path: str | Path, start: float, end: float) -> list[Any]:
    """The decoded sound that covers this span."""
    back = 0.0  # seconds before `start` to seek to
    while True:
        with open_video(path) as container:
            stream = container.streams.best("audio")
            if stream is None or stream.codec_context is None:
                raise errors.Unreadable(path, "it has no sound")
            beginning = float((stream.start_time or 0) * stream.time_base)
            packets = takewhile(lambda each: seconds(each) < end, demux(container, stream))  # lazy
            if container.format.name == "ogg":
                return _counted(packets, beginning, start)
            # After a seek, MPEG packets get their neighbours' times, and an MP3 lacks its first.
            if container.format.name == "mpeg":
                return _decoded(stream, dropwhile(lambda each: seconds(each) < start, packets))
            if start - back < beginning + 1:
                return _decoded(stream, packets)
            with suppress(av.error.PermissionError):  # FFmpeg's word for "nothing is that early"
                container.seek(math.floor((start - back) / stream.time_base), stream=stream)
            sought = list(dropwhile(lambda packet: not packet.is_keyframe, packets))
            if sought and seconds(sought[0]) <= start:  # a seek in an MPEG stream can land late
                return _decoded(stream, sought)
        back = 2 * back + 1


def _decoded(stream: Any, packets: Iterable[Any]) -> list[Any]:
    frames: list[Any] = []
    packets, lost = list(packets), []
    for number, packet in enumerate(packets):
        try:
            frames += stream.decode(packet)
        except av.FFmpegError:
            lost += [packet] if number else []  # a seek in an MPEG stream can land in mid-packet
    if lost:
        check_losses(lost, len(packets))
    return frames + stream.decode(None)


def _counted(packets: Iterable[Any], time: float, start: float) -> list[Any]:
    """Ogg gives times only to whole pages, and where a page has empty packets, FFmpeg's guesses
    within it are seconds early. So the samples are counted, from the `time` of the first."""
    frames = []
    for frame in (frame for packet in packets for frame in packet.decode()):
        time = max(time, seconds(frame))
        frame.pts = round(time / frame.time_base)
        time += frame.samples / frame.sample_rate
        if time > start:
            frames.append(frame)
    return frames


def _unbroken(frames: list[Any]) -> list[tuple[float, Any]]:
    """Audio frames joined until the clock jumps or the format changes, and when each run starts."""
    runs: list[tuple[float, Any]] = []
    expected, kind = -math.inf, None
    for frame in frames:
        time = expected if frame.pts is None else seconds(frame)
        this_kind = (frame.sample_rate, frame.layout.name, frame.format.name)
        if abs(time - expected) > 0.02 or this_kind != kind:
            runs.append((time, av.AudioFifo()))
            expected, kind = time, this_kind
        frame.pts = None  # or the queue would insist on times that are exact to the sample
        runs[-1][1].write(frame)
        expected += frame.samples / frame.sample_rate
    return [(time, queue) for time, queue in runs if math.isfinite(time) and queue.samples]


@functools.cache
def _mel_filters(rate: int, n_fft: int, n_mels: int, device: torch.device | None = None) -> Tensor:
    """Triangles of unit area on Slaney's scale, up to half the rate: [n_mels, n_fft // 2 + 1]."""
    per_log = 27 / math.log(6.4)  # the scale is linear up to 1000 Hz, which is 15 mel
    top = 15 + per_log * math.log(rate / 2000) if rate > 2000 else 3 * rate / 400
    mels = np.linspace(0, top, n_mels + 2)[:, None]
    edges = np.where(mels < 15, 200 * mels / 3, 1000 * np.exp((mels - 15) / per_log))
    low, peak, high = edges[:-2], edges[1:-1], edges[2:]
    bins = np.fft.rfftfreq(n_fft, 1 / rate)
    triangles = np.minimum((bins - low) / (peak - low), (high - bins) / (high - peak)).clip(0)
    return torch.tensor(triangles * 2 / (high - low), dtype=torch.float32, device=device)


def log_mel(waves: Tensor, rate: int, n_fft: int, hop: int, n_mels: int) -> Tensor:
    """[B, samples] -> normalised [B, 1, n_mels, 1 + samples // hop], lowest band first."""
    window = torch.hann_window(n_fft, device=waves.device)
    spectrum = torch.stft(waves, n_fft, hop, window=window, return_complex=True)
    squares = torch.view_as_real(spectrum.mT).square()  # [B, time, bins, 2], the order in memory
    power = squares[..., 0] + squares[..., 1]
    with precision.full_precision(waves.device):  # in float16, bands would overflow or vanish
        mel = F.linear(power, _mel_filters(rate, n_fft, n_mels, waves.device)).mT  # [B, mel, time]
    return ((mel + 2**-23).log()[:, None] - _MEAN) / _STD
