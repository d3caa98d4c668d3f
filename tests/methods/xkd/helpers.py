"""Reference cases and flags, for the tests of XKD."""

import re

import av
import numpy as np
import pytest
import torch

import train_xkd as xkd
from tests.helpers import vector


def case(name):
    """A reference case's inputs, and `check(key, actual)`."""
    inputs, expected, tolerance = vector("xkd", name)

    def check(key, actual):
        actual = actual.tolist() if isinstance(actual, torch.Tensor) else actual
        assert np.array(actual) == pytest.approx(np.array(expected[key]), **tolerance), key

    return inputs, check


def parse(*flags):
    return xkd.parse_args([*map(str, flags)])


def parse_new_run(*flags):
    """As `launch` leaves the flags of a run that does not resume."""
    args = parse(*flags)
    args.resume_from = None
    return args


def save_as_published(weights, folder, layout="module.{short}_{role}.backbone.", **more):
    """Our model's weights in a checkpoint.pth.tar, with the backbones' keys after `layout`."""

    def prefix(found):
        return layout.format(role=found[1], modality=found[2], short=found[2][:3])

    ours = re.compile(r"(student|teacher)s\.(video|audio)\.(?:backbone\.)?")
    model = {ours.sub(prefix, name): value for name, value in weights.items()}
    optimizer = {"state": {}, "param_groups": [{"lr": np.float64(1e-4), "betas": (0.9, 0.95)}]}
    state = {"model": model, "optimizer": optimizer, "epoch": 800, "amp": {"scale": 65536.0}}
    torch.save(state | more, folder / "checkpoint.pth.tar")
    return folder / "checkpoint.pth.tar"


def write_sound(path, wave, rate, channels=1):
    """A WAV, FLAC or MP3 file, with the same wave in each channel."""
    path.parent.mkdir(parents=True, exist_ok=True)
    codec = {".wav": "pcm_s16le", ".flac": "flac", ".mp3": "mp3"}[path.suffix]
    layout = "mono" if channels == 1 else "stereo"
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate, layout=layout)
        block = av.AudioFrame.from_ndarray(np.array([wave] * channels, "f4"), "fltp", layout)
        block.sample_rate, block.pts = rate, 0
        container.mux(stream.encode(block) + stream.encode())
    if codec == "mp3":  # PyAV 19 states too short a delay in the header. LAME's is 576 samples.
        data = bytearray(path.read_bytes())
        place = data.index(b"Info") + 141
        data[place : place + 2] = (576 << 4 | data[place + 1] & 15).to_bytes(2, "big")
        path.write_bytes(data)
