"""Telling by their content the results that have no receipt, as those of the first release.

A file that cannot be read in the expected way is someone else's.
"""

import json
import zipfile
from pathlib import Path

import numpy as np

from common import checkpoint
from common.data.files import natural_key
from common.data.images import IMAGE_SUFFIXES
from common.data.tables import read_own_csv
from common.errors import UserError
from common.methods.patch_contrast.model import description_path

_SIZES = ["img_size", "patch_size", "embed_dim", "depth", "num_heads"]


def is_features(path: Path) -> bool:
    """An array proves nothing alone: the table beside it must list an image for each row."""
    try:
        features = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError):
        return False
    names = [name for (name,) in read_own_csv(path.with_suffix(".paths.csv"), "path")]
    return (
        features.dtype == np.float32
        and features.ndim in (2, 4)
        and 0 < len(names) == len(features)
        and all(Path(name).suffix.lower() in IMAGE_SUFFIXES for name in names)
        and names == sorted(names, key=natural_key)
    )


def is_description(path: Path) -> bool:
    """Exactly the keys that `save_backbone` writes, in its order and its layout."""
    try:
        text = path.read_text(encoding="utf-8")
        about = json.loads(text)
    except (OSError, ValueError):
        return False
    match about:
        case {"architecture": dict(sizes), "mean": list(mean), "std": list(std)}:
            ours = {"architecture": sizes, "mean": mean, "std": std}
            return list(sizes) == _SIZES and text == json.dumps(ours, indent=2) + "\n"
    return False


def is_state_dict(path: Path) -> bool:
    """A bare backbone that was saved in our way, with our description beside it."""
    if not (is_description(description_path(path)) and zipfile.is_zipfile(path)):
        return False
    try:
        saved = checkpoint.load(path)
    except UserError:
        return False
    with zipfile.ZipFile(path) as archive:
        # The usual `torch.save(model.state_dict(), path)` names this folder after the file,
        # and stores an OrderedDict.
        is_saved_our_way = "archive/data.pkl" in archive.namelist() and type(saved) is dict
    return is_saved_our_way and {"cls_token", "pos_embed"} <= saved.keys()
