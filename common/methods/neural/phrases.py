"""--phrases, and the image-text model that puts them and the bank's images into one space."""

import re
from argparse import Namespace
from typing import Any

import torch

from common import backbones, log, words
from common.data import tables
from common.data.fingerprints import digest, hashes
from common.errors import refuse_if


def read_phrases(path: str) -> list[str]:
    """One a line, or a table's column of them. A text is a table if most lines name an image."""
    found = tables.read_lines(path)
    naming = [line for line in found if re.search(r"(?i)(^|[,;|\t])\S+\.(jpe?g|png)\b", line)]
    is_table = re.search(r"(?i)\.[ct]sv(\.gz)?$", path) or tables.is_json(path, "\n".join(found))
    if is_table or len(naming) > len(found) / 2:
        table = tables.Table(path)
        columns = table.titled(r"(phrase|caption|prompt|sentence|text)s?\d*")
        advice = "Give it that title, or write one phrase a line into a .txt file."
        refuse_if(not columns, f"--phrases: the table {path} has no column `phrase`. {advice}")
        found = [phrase for column in columns for cell in table.lists(column) for phrase in cell]
    refuse_if(not found, f"--phrases: {path} holds no phrase")
    return list({tables.as_seen(phrase).lower(): phrase for phrase in found}.values())


class Phrases:
    """The `texts`, and their `embeddings` [phrases, width] of length 1, on the CPU."""

    def __init__(self, tower: Any, args: Namespace) -> None:
        self.texts, source = read_phrases(args.phrases), args.text_model or args.backbone
        flag = "--text_model" if args.text_model else "--phrases without --text_model"
        self.model = words.ImageText(source, flag)
        self.fingerprint = digest(hashes(sorted(backbones.model_path(source, flag).glob("*.*"))))
        self.meets_read_out = not args.text_model and self._is_image_tower(tower, args.image_size)
        route = "read-out" if self.meets_read_out else f"top {args.top} images in the bank"
        log.info(f"{source} compares {len(self.texts):,} phrases with each voxel's {route}")
        self.embeddings = self.model.texts(self.texts).cpu()

    def _is_image_tower(self, tower: Any, side: int) -> bool:
        """Whether the run's features are the model's embedding. Names cannot tell: the run may
        have inner layers, another size or pooling, or weights that have been replaced since."""
        pixels = torch.randint(256, (1, 3, side, side), dtype=torch.uint8, device=tower.mean.device)
        ours, theirs = tower(tower.normalise(pixels)), self.model.images(pixels)
        return ours.shape == theirs.shape and float(torch.cosine_similarity(ours, theirs)) > 0.999
