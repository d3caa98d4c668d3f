"""--phrases, and the image-text model that puts them and the bank's images into one space."""

import re
from argparse import Namespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import backbones, log, precision, words
from common.data import tables
from common.data.fingerprints import hashes
from common.errors import refuse_if
from common.loader import Batch, EvalLoader


def read_phrases(path: str) -> list[str]:
    """One a line, or a table's column of them. A text that names images is a table too."""
    text, found = tables.read_text(path), tables.read_lines(path)
    names_images = re.search(r"(?im)(^|[,;|\t])\S+\.(jpe?g|png)\b", text)
    if names_images or re.search(r"(?i)\.[ct]sv(\.gz)?$", path) or tables.is_json(path, text):
        table = tables.Table(path)
        columns = table.titled(r"(phrase|caption|prompt|sentence|text)s?\d*")
        advice = "Give it that title, or write one phrase a line into a .txt file."
        refuse_if(not columns, f"--phrases: the table {path} has no column `phrase`. {advice}")
        found = [phrase for column in columns for cell in table.lists(column) for phrase in cell]
    refuse_if(not found, f"--phrases: {path} holds no phrase")
    return list({tables.as_seen(phrase).lower(): phrase for phrase in found}.values())


class Phrases:
    """The `texts`, and their `embeddings` [phrases, width] of length 1."""

    def __init__(self, tower: Any, args: Namespace) -> None:
        self.texts, self.source = read_phrases(args.phrases), args.text_model or args.backbone
        flag = "--text_model" if args.text_model else "--phrases without --text_model"
        self.model = words.ImageText(self.source, flag)
        self.args = Namespace(**vars(args) | {"image_size": self.model.side})  # for the bank
        self.meets_read_out = not args.text_model and self._is_image_tower(tower, args.image_size)
        route = "read-out" if self.meets_read_out else f"top {args.top} images in the bank"
        log.info(f"{self.source} compares {len(self.texts):,} phrases with each voxel's {route}")
        self.embeddings = self.model.texts(self.texts)

    def _is_image_tower(self, tower: Any, side: int) -> bool:
        """Whether the run's features are the model's embedding. Names cannot tell: the run may
        have inner layers, another size or pooling, or weights that have been replaced since."""
        pixels = torch.randint(256, (1, 3, side, side), dtype=torch.uint8, device=tower.mean.device)
        ours, theirs = tower(tower.normalise(pixels)), self.model.images(pixels)
        return ours.shape == theirs.shape and float(torch.cosine_similarity(ours, theirs)) > 0.999

    def embed_bank(self, images: Any) -> None:
        """`images` is the script's dataset of the bank, made with `self.args`."""
        args, model = self.args, self.model
        refuse_if(len(images) <= args.top, "--phrases needs more images in --bank than --top")

        def compute(batch: Batch) -> Tensor:
            with precision.evaluating(model, args):
                return model.images(batch["image"])

        files = sorted(backbones.model_path(self.source, "--text_model").glob("*.*"))
        what = f"words {list(hashes(files))} in {precision.chosen_for(model, args)}"
        row = np.dtype((np.float32, self.embeddings.shape[1]))
        self._rows = images.stimuli.cache(row, what, images.load, args)
        self._rows.fill(EvalLoader(images, args), compute)
        readable = np.flatnonzero(self._rows.has_row).tolist()
        self._mean = torch.tensor(sum(self._rows[index] for index in readable) / len(readable))

    def contrast(self, top: Tensor) -> Tensor:
        """Images of the bank [rows, images] -> each row's mean embedding, less the whole bank's.
        What fits every image cancels."""
        means = torch.stack([self._rows.floats(images).mean(0) for images in top.tolist()])
        return (means - self._mean).to(top.device)
