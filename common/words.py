"""Images and texts in one space, by a CLIP (arXiv:2103.00020) or a SigLIP (arXiv:2303.15343)."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from common import backbones, distributed
from common.data.tables import read_json
from common.errors import UserError, refuse_if, require

_SAFE = {"trust_remote_code": False}  # a model's files are data


def reads_text(source: str, flag: str) -> bool:
    """Whether this Hugging Face name or folder is a whole CLIP or SigLIP. All ranks call this."""
    if backbones.is_timm_name(backbones.name_or_path(source)):
        return False
    config = backbones.model_path(source, flag, with_weights=False) / "config.json"
    return config.is_file() and read_json(config).get("model_type") in ("clip", "siglip")


def image_size(source: str, flag: str) -> int:
    """The side at which a CLIP's or SigLIP's images match its texts. It refuses other models."""
    problem = f"{flag}: {source} is no CLIP or SigLIP in the format of transformers"
    refuse_if(not reads_text(source, flag), f"{problem}, like google/siglip-base-patch16-224")
    config = read_json(backbones.model_path(source, flag, with_weights=False) / "config.json")
    return config.get("vision_config", {}).get("image_size", 224)  # a file may omit the default


def load_tokenizer(transformers: Any, source: str | Path, **options: Any) -> Any:
    """A model's own. If its files are missing, transformers by itself would make an empty one."""
    found = transformers.AutoTokenizer.from_pretrained(source, **_SAFE | options)
    words = found.get_vocab().keys() - found.all_special_tokens
    refuse_if(len(words) < 2, "it lacks its tokeniser's files")
    return found


class ImageText(nn.Module):
    """Both towers, frozen, on this rank's device. All ranks create it, and errors name `flag`.

    Embeddings have length 1, and the model's logit for a pair is `scale` times their product.
    """

    def __init__(self, source: str, flag: str) -> None:
        super().__init__()
        self.side = image_size(source, flag)
        transformers = require("transformers", f"{flag} {source}")
        folder = backbones.model_path(source, flag)
        try:
            self._tokenizer = load_tokenizer(transformers, folder)
            self._processor = transformers.AutoImageProcessor.from_pretrained(folder, **_SAFE)
        except Exception as error:  # transformers raises many kinds, with no common base
            raise UserError(f"{flag}: cannot load {source}: {error}") from error
        self.model = backbones.from_transformers(transformers.AutoModel, folder, flag, **_SAFE)
        self.to(distributed.device(), torch.float32).requires_grad_(False).eval()
        self.scale = float(self.model.logit_scale.exp())

    def texts(self, texts: Sequence[str]) -> Tensor:
        """[texts, width]. A text is cut after the model's 64 or 77 tokens."""
        length = self.model.config.text_config.max_position_embeddings
        options = {"padding": "max_length", "max_length": length, "truncation": True}  # as trained
        tokens = self._tokenizer([text.lower() for text in texts], **options, return_tensors="pt")
        batches = tokens["input_ids"].to(self.model.device).split(64)
        quiet = None if distributed.is_main() else True
        found = [self.model.get_text_features(x) for x in tqdm(batches, leave=False, disable=quiet)]
        return F.normalize(torch.cat([each.pooler_output for each in found]), dim=1)

    def images(self, pixels: Tensor) -> Tensor:
        """uint8 [B, 3, side, side] -> [B, width]."""
        inputs = self._processor(pixels, return_tensors="pt").to(self.model.device)
        return F.normalize(self.model.get_image_features(**inputs).pooler_output.float(), dim=1)

    def projection(self) -> Tensor:
        """[width, features], from the image tower's pooled output. SigLIP needs none."""
        if hasattr(self.model, "visual_projection"):
            return self.model.visual_projection.weight.data
        return torch.eye(self.model.config.vision_config.hidden_size)
