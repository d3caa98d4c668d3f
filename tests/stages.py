"""Every kind of training run, on a few generated files: 32 samples, 32 steps of two passes each."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from common.data.video import write_video

STEPS = 32


@dataclass
class Stage:
    script: str
    flags: list
    data: Path

    def command(self, ranks=1):
        per_rank = self.script == "train_tagger.py"
        batch = ["--batch_size", 8 // ranks if per_rank else 8]
        return [*self.flags, *batch, *(["--nproc", ranks] if ranks > 1 else [])]


def write_photos(folder):
    rng = np.random.default_rng(0)
    for split, count in (("train", 32), ("val", 5)):
        (folder / split).mkdir(parents=True)
        for number in range(count):
            pixels = rng.integers(256, size=(5, 5, 3), dtype=np.uint8)
            Image.fromarray(pixels).resize((56, 48)).save(folder / split / f"{number}.png")
            (folder / split / f"{number}.txt").write_text(f"t{number % 2}, u{number % 3}")
        np.save(folder / f"{split}.npy", rng.normal(size=(count, 300)).astype(np.float32))


def write_clips(folder):
    rng = np.random.default_rng(0)
    rows = ["path,label,split"]
    for split, count in (("train", 32), ("val", 5)):
        for number in range(count):
            frames = rng.integers(256, size=(6, 4, 4, 3), dtype=np.uint8).repeat(6, 1).repeat(6, 2)
            sound = np.sin(np.arange(12000) / (1 + number % 2)) / 3 + rng.normal(0, 0.1, 12000)
            write_video(folder / split / f"{number}.mp4", frames, 4, sound, 8000)
            (folder / split / f"{number}.txt").write_text(f"clip {number % 5}")
            rows.append(f"{split}/{number}.mp4,c{number % 2},{split}")
    (folder / "labels.csv").write_text("\n".join(rows))


SHARED = "--preset tiny --gradient_accumulation_steps 2 --log_every 1 --save_every 2"
EPOCHS = "--epochs 16 --eval_every 2"
VIDEO = """--image_text_folder {0}/train --val_folder {0}/val --image_size 24 --num_targets 2 --ch 4
    --ch_mult 1 1 1 1 --norm_groups 2 --n_embed 16 --disc_width 2 --iters 32 --eval_every 4"""
FLAGS = {
    "neural": EPOCHS
    + """ --images {0}/train --responses {0}/train.npy --val_images {0}/val
        --val_responses {0}/val.npy --image_size 32 --grid 1 --row_order natural""",
    "xkd": EPOCHS + " --data_dir {0} --warmup_epochs 2 --encoder 16,1,2 --head 16 8 32",
    "patch_contrast": EPOCHS
    + " --data_root {0}/train --val_root {0}/val --colour --warmup_epoch 2",
    "tagger": EPOCHS + " --imgs_train {0}/train --imgs_val {0}/val",
    "vqgan": VIDEO + " --mode train_vae --disc_weight 0.8 --disc_start 2 --restart_every 3",
    "mmvid": VIDEO
    + """ --vae_iters 4 --vae_batch_size 4 --dim 16 --depth 1 --heads 2 --lr_scheduler_warmup 2
        --eval_num 2 --mp_T 2 --n_sample 1 --n_per_sample 1""",
    "finetune": EPOCHS
    + """ --mode finetune --modality video --data_dir {0} --label_train {0}/labels.csv
        --warmup_epochs 2 --encoder 16,1,2""",
}


def make_stage(name, folder):
    method = {"vqgan": "mmvid", "finetune": "xkd"}.get(name, name)
    (write_clips if method in ("xkd", "mmvid") else write_photos)(folder)
    script = f"train_{method}.py"
    return Stage(
        script, [word.format(folder) for word in f"{SHARED} {FLAGS[name]}".split()], folder
    )
