"""The data and the flags that each script is timed with."""

import functools
import importlib

import numpy as np
import torch

from common.data import demo, video
from common.methods.mmvid.vqgan import VQGAN
from tests.benchmarks.xkd import write_source

TAGS, VOXELS = 12_547, 20_000
SCRIPTS = {name: f"train_{name}" for name in "neural xkd patch_contrast tagger mmvid".split()}
SCRIPTS |= {"vqgan": "train_mmvid", "finetune": "train_xkd"}
MODES = {
    "vqgan": ["--mode", "train_vae"],
    "finetune": ["--mode", "finetune", "--modality", "video"],
}

# The published architectures, on files of the usual size.
PUBLISHED = {
    "neural": "--images {0}/photos --responses {0}/responses.npy --pretrained 0 --val_share 0.2 "
    "--solver adamw --preset paper",
    "xkd": "--data_dir {0}/videos --preset paper",
    "patch_contrast": "--data_root {0}/photos --preset paper",
    "tagger": "--imgs_train {0}/photos --class_map {0}/tags.txt --val_share 0.2 --epochs 100 "
    "--preset paper",
    "mmvid": "--image_text_folder {0}/clips/train --val_folder {0}/clips/val --frame_step 1 "
    "--which_transformer scratch",
    "vqgan": "--image_text_folder {0}/videos/train --val_folder {0}/videos/val "
    "--preset paper --disc_start 0 --disc_weight 0.8",
    "finetune": "--data_dir {0}/videos --label_train {0}/videos/labels.csv",
}
CPU_BATCH = {"neural": 32, "xkd": 1, "patch_contrast": 4, "tagger": 2, "mmvid": 1, "vqgan": 1}
GPU_BATCH = {"neural": 32, "xkd": 8, "patch_contrast": 32, "tagger": 16, "mmvid": 8, "vqgan": 8}
CPU_BATCH["finetune"], GPU_BATCH["finetune"] = 2, 4
LONE_CLIP = ["--negvc", "--vid_strategy_prob", "0,1,1,1"]  # a batch of one has no negatives


@functools.cache
def write_files(folder, videos):
    """640 x 480 JPEGs, 10 s videos of 340 x 256 with sound, and clips of 8 such frames."""
    rng, photos = np.random.default_rng(0), demo.photos()
    (folder / "photos").mkdir()
    for number in range(80):
        photo = photos[number % len(photos)].rotate(number / 10).resize((640, 480))
        photo.save(folder / "photos" / f"{number:02}.jpg", quality=90)
        tags = ", ".join(f"t{tag}" for tag in rng.choice(TAGS, 30, replace=False))
        (folder / "photos" / f"{number:02}.txt").write_text(tags)
    (folder / "tags.txt").write_text("\n".join(f"t{tag}" for tag in range(TAGS)))
    np.save(folder / "responses.npy", rng.standard_normal((80, VOXELS), np.float32))

    write_source(folder / "videos.mp4")
    frames = [np.asarray(photos[0])[:256, left : left + 340] for left in range(8)]
    video.write_video(folder / "clips.mp4", frames, 8)
    for kind in ("videos", "clips"):
        for split, count in (("train", videos), ("val", 2)):
            (folder / kind / split).mkdir(parents=True)
            for number in range(count):
                padding = b"\0\0\0\x10free" + rng.bytes(8)  # an MP4 box, so that it is no copy
                data = (folder / f"{kind}.mp4").read_bytes() + padding
                (folder / kind / split / f"{number}.mp4").write_bytes(data)
                (folder / kind / split / f"{number}.txt").write_text(f"{split} clip {number}")
    clips = sorted(path.relative_to(folder / "videos") for path in folder.glob("videos/*/*.mp4"))
    rows = [f"{clip},class{int(clip.stem) % 2},{clip.parent}" for clip in clips]
    (folder / "videos/labels.csv").write_text("\n".join(["path,label,split", *rows]))


def flags_for(name, size, device, folder, tiny_model=False):
    """The tiny size is that preset on its demo set. `tiny_model` runs it on the usual files."""
    flags = [*MODES.get(name, [])]
    if size == "published":
        write_files(folder, videos=2 if device == "cpu" else 8)
        batch = (CPU_BATCH if device == "cpu" else GPU_BATCH)[name]
        flags += [word.format(folder) for word in PUBLISHED[name].split()]
        flags += ["--batch_size", str(batch), *(LONE_CLIP if (name, batch) == ("mmvid", 1) else [])]
    if size == "tiny" or tiny_model:
        flags += ["--preset", "tiny"]
    elif SCRIPTS[name] == "train_xkd":  # the published recipe, from scratch
        flags += ["--encoder", "base_encoder"]
    if name == "mmvid":  # an untrained VQGAN is as fast as any
        args = importlib.import_module("train_mmvid").parse_args(flags)
        torch.save(VQGAN(args).state_dict(), folder / "vqgan.pt")
        flags += ["--vae_path", str(folder / "vqgan.pt")]
    return flags
