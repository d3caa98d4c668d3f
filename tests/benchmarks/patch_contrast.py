"""The patch-contrast loader against torchvision and albumentations, in CPU time on one thread,
and the peak memory of predicting patch features.

python -m tests.benchmarks.patch_contrast
"""

import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch.utils.data import default_collate
from torchvision import transforms as T

import train_patch_contrast as pc
from common.data import demo
from common.loader import TrainLoader
from common.sampler import Shard
from tests.methods.patch_contrast.inputs import read_photos

BATCH, ROUNDS = 32, 20
# A child's peak counts its parent's memory too, so a small process stands between.
PRINT_PEAK = """
import resource, subprocess, sys
subprocess.run([sys.executable, *sys.argv[1:]], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def plain_view(blur, solarize):
    def gaussian(image):  # Pillow's, as published: torchvision's own is slower
        return image.filter(ImageFilter.GaussianBlur(np.random.uniform(0.1, 2)))

    steps = [
        T.RandomResizedCrop(224, scale=(0.2, 1)),
        T.RandomHorizontalFlip(),
        T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
        T.RandomGrayscale(0.2),
        T.RandomApply([gaussian], blur),
        T.RandomSolarize(128, solarize),
        T.PILToTensor(),
    ]
    return T.Compose(steps)


def torchvision_batch(paths):
    views = plain_view(1, 0), plain_view(0.1, 0.2)
    images = (Image.open(path).convert("RGB") for path in paths)
    return default_collate([[view(image) for view in views] for image in images])


def albumentations_loader(with_colours):
    """OpenCV decodes and resizes, and does not antialias."""
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or the import would go online
    import albumentations as A
    import cv2

    cv2.setNumThreads(0)
    views = []
    for blur, solarize in [(1, 0), (0.1, 0.2)]:
        crop = [A.RandomResizedCrop((224, 224), scale=(0.2, 1)), A.HorizontalFlip()]
        colours = [
            A.ColorJitter(0.4, 0.4, 0.2, 0.1, p=0.8),
            A.ToGray(p=0.2),
            A.GaussianBlur(sigma_limit=(0.1, 2), p=blur),
            A.Solarize(p=solarize),
        ]
        views.append(A.Compose(crop + colours if with_colours else crop))

    def batch(paths):
        images = (cv2.imread(str(path), cv2.IMREAD_COLOR_RGB) for path in paths)
        return default_collate([[view(image=image)["image"] for view in views] for image in images])

    return batch


def measure_prediction(folder, count):
    """One block of ViT-S gives features of the published size, in a twelfth of the time."""
    sizes = {"img_size": 224, "patch_size": 16, "embed_dim": 384, "depth": 1, "num_heads": 8}
    pc.write_backbone(pc.ViT(sizes), folder / "backbone.pth")
    photo = demo.photos()[0].resize((224, 224))
    for number in range(count):
        photo.save(folder / f"{number}.jpg")

    flags = ["--checkpoint", folder / "backbone.pth", "--input", folder, "--output", folder]
    flags += ["--features", "patch", "--batch_size", "16", "--workers", "0", "--device", "cpu"]
    command = [sys.executable, "-c", PRINT_PEAK, pc.__file__, "--mode", "predict", *flags]
    peak = int(subprocess.check_output(command)) * (1 if sys.platform == "darwin" else 1024)
    written = (folder / "features.npy").stat().st_size
    print(f"predict, {count} images: {written / 1e6:.0f} MB of features, peak {peak / 1e6:.0f} MB")


def main():
    torch.set_num_threads(1)
    seconds = Counter()

    def timed(name, function, *arguments):
        start = time.process_time()
        result = function(*arguments)
        seconds[name] += time.process_time() - start
        return result

    peers = {"torchvision": torchvision_batch}
    if importlib.util.find_spec("albumentations"):
        peers["albumentations"] = albumentations_loader(with_colours=True)
        peers["albumentations, no colours"] = albumentations_loader(with_colours=False)
    else:
        print("albumentations is skipped, since it is not installed: pip install albumentations")

    with tempfile.TemporaryDirectory() as folder:
        for number, photo in enumerate(demo.photos() * (BATCH // 2)):
            photo.resize((640, 480)).save(f"{folder}/{number}.jpg", quality=90)
        photos = read_photos(folder)
        args = pc.parse_args(["--preset", "paper", "--data_root", folder, "--workers", "0"])
        args.global_batch = BATCH
        source = TrainLoader(pc.Samples(photos, args), args)  # a worker only indexes it
        for epoch in range(ROUNDS):  # in turns, so that a busy machine slows all alike
            batch, *_ = timed("ours", source.__getitem__, Shard(epoch, list(range(BATCH)), 1, True))
            timed("colours", pc.recolour, batch, args)
            for name, peer in peers.items():
                timed(name, peer, photos.paths)

    ms = {name: 1000 * total / BATCH / ROUNDS for name, total in seconds.items()}
    print(f"our loader: {ms['ours']:.2f} ms an image, with matching and without the colours")
    print(f"our colours: {ms['colours']:.2f} ms an image on the device, here one CPU thread")
    for name in peers:
        print(f"{name}: {ms[name]:.2f} ms an image; ours is {ms[name] / ms['ours']:.2f}x as fast")


if __name__ == "__main__":
    main()
    for count in (200, 2000):
        with tempfile.TemporaryDirectory() as folder:
            measure_prediction(Path(folder), count)
