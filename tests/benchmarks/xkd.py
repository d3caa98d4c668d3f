"""A loader worker against a plain one, on 340 x 256 H.264 at the published clip size, and the
frame reader against a plain decode, torchcodec and decord.

python -m tests.benchmarks.xkd
"""

import itertools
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
from common.data import demo, video
from common.data.images import IMAGENET_MEAN, IMAGENET_STD
from common.data.video_index import index_videos
from common.methods.xkd import media, sound

SECONDS, FPS, CLIPS, WINDOWS = 10, 30, 30, 24
FORMATS = {"h264.ts": "libx264", "mpeg4.avi": "mpeg4", "mpeg2.mpg": "mpeg2video"}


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
    local = sound.log_mel(wave[:, :16000], 16000, 1024, 143, 80)[..., :90]
    return (
        plain_view(images, 112, (0.2, 1), 0, 0, rng),
        plain_view(images[:8], 96, (0.08, 0.4), 0.2, 0.5, rng),
        sound.log_mel(wave, 16000, 1024, 143, 80),
        torch.nn.functional.interpolate(local, (80, 112), mode="bicubic", align_corners=True),
    )


def encode_copy(source, path, codec):
    """With B-frames, and a keyframe every half second."""
    with av.open(str(source)) as original, av.open(str(path), "w") as container:
        stream = container.add_stream(codec, FPS, {"g": "15", "bf": "2", "threads": "1"})
        stream.width, stream.height, stream.bit_rate = 340, 256, 1_000_000
        for frame in original.decode(video=0):
            frame.pict_type = av.video.frame.PictureType.NONE
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def plain_frames(path, window):
    scaler = av.video.reformatter.VideoReformatter()
    with av.open(str(path)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        frames = itertools.islice(container.decode(video=0), window.start, window.stop, window.step)
        options = {"interpolation": "BILINEAR", "threads": 1}
        return [scaler.reformat(f, 149, 112, "rgb24", **options).to_ndarray() for f in frames]


def torchcodec_frames(path, window):
    from torchcodec.decoders import VideoDecoder
    from torchcodec.transforms import Resize

    options = {"dimension_order": "NHWC", "num_ffmpeg_threads": 1}
    return VideoDecoder(path, transforms=[Resize((112, 149))], **options)[window].numpy()


def decord_frames(path, window):
    from decord import VideoReader

    reader = VideoReader(str(path), width=149, height=112, num_threads=1)
    return reader.get_batch(range(window.start, window.stop, window.step)).asnumpy()


def compare_readers(path):
    """Windows of 16 frames at a stride of 4, read by each in turn from a newly opened file. Each
    resizes in its own way, so a frame is right if no other of the video is more like it."""
    times = video.frame_times(path)
    peers = {"torchcodec": torchcodec_frames, "decord": decord_frames}
    jobs = {"ours": lambda path, window: video.read_frames(path, times[window], 112)}
    jobs |= {"plain": plain_frames, **peers}

    def rows(frames):
        return torch.tensor(np.array(frames)[:, ::3, ::3, 1]).flatten(1).float()

    true = rows(plain_frames(path, slice(0, len(times), 1)))
    results, failed = {name: [] for name in jobs}, {}
    orders = itertools.cycle(itertools.permutations(jobs))  # or the first would warm the caches
    for start in [0, *np.linspace(0, len(times) - 64, WINDOWS).astype(int).tolist()]:
        for name in (name for name in next(orders) if name not in failed):
            before = time.process_time()
            try:
                frames = jobs[name](path, slice(start, start + 64, 4))
            except Exception as error:  # absent, without FFmpeg's libraries, or lost in this file
                if name not in peers:
                    raise
                failed[name] = f"{error!r:.100}"
                continue
            spent = time.process_time() - before
            nearest = torch.cdist(rows(frames), true).argmin(1).tolist()
            results[name].append((1000 * spent, nearest == [*range(start, start + 64, 4)]))
    ours = np.mean(results["ours"][1:], 0)[0]  # the first window is a warm-up
    for name in jobs:
        if name in failed:
            print(f"{path.name}, {name}: skipped: {failed[name]}")
            continue
        spent, right = np.mean(results[name][1:], 0)
        speed = f"{spent:.1f} ms, {ours / spent:.2f}x the speed of ours"
        print(f"{path.name}, {name}: {speed}, {right:.0%} of the windows right")


def main():
    torch.set_num_threads(1)
    media.MEMORY = 0  # as for a set that is too large to keep
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "clip.mp4")
        write_source(path)
        copies = [encode_copy(path, Path(folder, name), codec) for name, codec in FORMATS.items()]
        for file in (path, *copies):
            compare_readers(file)
        flags = ["--preset", "paper", "--cache_dir", folder, "--workers", "0"]
        args = train_xkd.parse_args(flags)
        videos = index_videos([path], args)
        direct, cached = (
            train_xkd.Samples(media.Clips([path], media.MODALITIES, args, videos), args)
            for _ in range(2)
        )
        assert cached.clips.use_copies()
        batch = default_collate([cached.load(0, np.random.default_rng(0))])  # makes the copy
        jobs = {
            "plain worker": lambda rng: plain_load(path, rng),
            "our worker, originals": lambda rng: direct.load(0, rng),
            "our worker, copies": lambda rng: cached.load(0, rng),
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
