"""Images and texts in one space, beside the models' own logits."""

import pytest
import torch

from common.errors import UserError
from common.words import ImageText, reads_text
from tests.helpers import tiny_image_text

pytestmark = pytest.mark.slow
FLAG = "--text_model"


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_products_are_the_models_own_logits(kind, tmp_path):
    transformers = pytest.importorskip("transformers")
    model = tiny_image_text(tmp_path, kind)
    pixels, texts = torch.randint(256, (3, 3, 32, 32), dtype=torch.uint8), ["a cat", "long " * 30]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokens = tokenizer(texts, padding="max_length", max_length=40, truncation=True)
    images = transformers.AutoImageProcessor.from_pretrained(tmp_path)(pixels, return_tensors="pt")
    logits = model(torch.tensor(tokens["input_ids"]), **images).logits_per_image
    logits = logits - getattr(model, "logit_bias", 0)

    ours = ImageText(str(tmp_path), FLAG)
    found = ours.scale * ours.images(pixels) @ ours.texts(["A Cat", texts[1]]).T
    torch.testing.assert_close(found, logits, atol=1e-3, rtol=0)
    assert (found[:, 0] - found[:, 1]).abs().min() > 0.01


@pytest.mark.parametrize("kind", ["clip", "siglip"])
@pytest.mark.parametrize("missing", ["tokenizer*", "model.safetensors", "preprocessor*"])
def test_an_incomplete_folder_is_refused(kind, missing, tmp_path):
    tiny_image_text(tmp_path, kind)
    for path in tmp_path.glob(missing):
        path.unlink()
    with pytest.raises(UserError, match=f"{FLAG}: cannot load"):
        ImageText(str(tmp_path), FLAG)


def test_other_models_read_no_text(tmp_path):
    tiny_image_text(tmp_path / "whole", "siglip").vision_model.save_pretrained(tmp_path / "half")
    for source in ("resnet18", str(tmp_path), str(tmp_path / "half")):
        assert not reads_text(source, FLAG)
        with pytest.raises(UserError, match="is no CLIP or SigLIP"):
            ImageText(source, FLAG)
