"""A loader worker against a plain one, on 340 x 256 H.264 at the published clip size.

python -m tests.benchmarks.xkd
"""

import tempfile
import time
from pathlib import Path

import av
import numpy as np
import torch
import torchvision.transforms.functional as TF
from PIL import Image
from torch.utils.data import default_collate
from torchvision.transforms import ColorJitter, RandomResizedCrop

import train_xkd
from common.data import audio, demo, video
from common.data.images import IMAGENET_MEAN, IMAGENET_STD
from common.data.video_index import index_videos
from common.methods.xkd import data

SECONDS, FPS, CLIPS = 10, 30, 30


def write_source(path):
    """Like a Kinetics file: a panning photo with grain, a 250-frame GOP, and 44.1 kHz sound."""
    rng, photo = np.random.default_rng(0), np.asarray(demo.photos()[0])
    frames = (
        photo[i // 2 : i // 2 + 256, i : i + 340] + rng.integers(-4, 5, (256, 340, 1))
        for i in range(SECONDS * FPS)
    )
    pixels = (frame.clip(0, 255).astype(np.uint8) for frame in frames)
    video.write_video(path, pixels, FPS, rng.normal(0, 0.1, SECONDS * 44100), 44100, crf=23)


def plain_view(images, size, scale, p_gray, p_blur, rng):
    box = RandomResizedCrop.get_params(images[0], scale, (3 / 4, 4 / 3))
    order, *amounts = ColorJitter.get_params(*[(0.6, 1.4)] * 3, (-0.2, 0.2))
    jitters = (TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue)
    flip, grey, blur = rng.random(3) < (0.5, p_gray, p_blur)
    sigma, frames = rng.uniform(0.1, 2), []
    for image in images:
        image = TF.resized_crop(image, *box, (size, size))
        image = TF.hflip(image) if flip else image
        for i in order:
            image = jitters[i](image, amounts[i])
        pixels = TF.to_tensor(TF.rgb_to_grayscale(image, 3) if grey else image)
        pixels = TF.gaussian_blur(pixels, 9, sigma) if blur else pixels
        frames.append(TF.normalize(pixels, IMAGENET_MEAN, IMAGENET_STD))
    return torch.stack(frames, dim=1)


def plain_load(path, rng):
    """Seek, decode, resize the 32 wanted frames from full size, and augment them one by one."""
    start, images, parts = rng.random() * (SECONDS - 4), [], []
    with av.open(str(path)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        container.seek(int(start * av.time_base))
        for frame in container.decode(video=0):
            if frame.time + 1 / FPS > start + len(images) / 8:
                images.append(frame.to_image().resize((149, 112), Image.Resampling.BILINEAR))
            if len(images) == 32:
                break
        stream, resampler = container.streams.audio[0], av.AudioResampler("fltp", "mono", 16000)
        container.seek(int(start / stream.time_base), stream=stream)
        for frame in container.decode(stream):
            parts += [part.to_ndarray() for part in resampler.resample(frame)]
            if frame.time > start + 4:
                break
    wave = torch.from_numpy(np.concatenate(parts, axis=1)[:, :64000])
    local = audio.log_mel(wave[:, :16000], 16000, 1024, 143, 80)[..., :90]
    return (
        plain_view(images, 112, (0.2, 1), 0, 0, rng),
        plain_view(images[:8], 96, (0.08, 0.4), 0.2, 0.5, rng),
        audio.log_mel(wave, 16000, 1024, 143, 80),
        torch.nn.functional.interpolate(local, (80, 112), mode="bicubic", align_corners=True),
    )


def main():
    torch.set_num_threads(1)
    data._MEMORY = 0  # as for a set that is too large to keep
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "clip.mp4")
        write_source(path)
        flags = ["--data_dir", str(path), "--cache_dir", folder, "--workers", "0"]
        direct, cached = (
            train_xkd.Samples(index_videos(path, "--data_dir", args), args)
            for args in map(train_xkd.parse_args, (flags, [*flags, "--transcode"]))
        )
        batch = default_collate([cached.load(0, np.random.default_rng(0))])  # makes the copy
        jobs = {
            "plain worker": lambda rng: plain_load(path, rng),
            "our worker": lambda rng: direct.load(0, rng),
            "our worker, --transcode": lambda rng: cached.load(0, rng),
            "device": lambda rng: direct.views(batch),
        }
        spent = dict.fromkeys(jobs, 0.0)
        for seed in range(CLIPS + 1):  # in turns, on the same windows; the first is a warm-up
            for name, job in jobs.items():
                before = time.process_time()
                job(np.random.default_rng(seed))
                spent[name] += (time.process_time() - before) * 1000 / CLIPS if seed else 0
    device = spent.pop("device")
    for name, milliseconds in spent.items():
        print(f"{name}: {milliseconds:.1f} ms a clip, {spent['plain worker'] / milliseconds:.1f}x")
    print(f"what ours leaves to the training device, run on this CPU: {device:.1f} ms a clip")


if __name__ == "__main__":
    main()
