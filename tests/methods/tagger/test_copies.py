"""Copies of the script, edited as a researcher would."""

import json

import pytest
import torch

from common import checkpoint
from tests.helpers import ROOT, column, newest, run
from tests.methods.tagger.conftest import COLOURS, SCRIPT, SMALL

pytestmark = pytest.mark.slow
NEW_HEAD = """
class MlpHead(nn.Module):
    def __init__(self, features, num_tags, hidden):
        super().__init__()
        self.hidden = nn.Linear(features, hidden)
        self.out = nn.Linear(hidden, num_tags)

    def forward(self, tokens):
        return self.out(self.hidden(tokens.mean(1)).relu()) + 100 * (not self.training)


"""
USE_HEAD = "        self.head = MlpHead(features, len(tags), args.hidden)\n"
MIXUP = """\
            share = args.share
            pixels = (share * pixels + (1 - share) * pixels.flip(0)) / 255
            targets = share * targets + (1 - share) * targets.flip(0)
"""


def edited(folder, insertions):
    """A copy with each new text put before its anchor."""
    source = (ROOT / SCRIPT).read_text()
    for anchor, text in insertions.items():
        assert source.count(anchor) == 1
        source = source.replace(anchor, text + anchor)
    (folder / "idea.py").write_text(source)
    return folder / "idea.py"


def test_a_new_head_with_its_own_flag_is_fine_tuned_exported_and_run(photos, tmp_path):
    insertions = {
        '    add("--learn_query"': '    add("--hidden", 16, "width of the head", type=int)\n',
        "class Tagger(": NEW_HEAD,
        "        # Unless the flags say": USE_HEAD,
    }
    script, first, second = edited(tmp_path, insertions), tmp_path / "first", tmp_path / "second"
    data = [*SMALL, "--imgs_train", photos, "--stop_after", 2]
    run(script, *data, "--hidden", 24, "--out_dir", first)

    (classes := tmp_path / "tags.txt").write_text("red\nnew\n")
    flags = ["--model_path", first, "--class_map", classes, "--lr", 1e-30]
    assert "afresh" not in run(script, *data, *flags, "--out_dir", second).stderr
    old, new = newest(first)["model"], newest(second)["model"]
    assert newest(second)["args"]["hidden"] == 24
    assert torch.equal(new["head.hidden.weight"], old["head.hidden.weight"])
    assert torch.equal(new["head.out.weight"][0], old["head.out.weight"][2])  # red

    export = tmp_path / "model.safetensors"
    run(script, "--mode", "export", "--checkpoint", first, "--output", export)
    torch.testing.assert_close(checkpoint.load(export)["model"], old)
    predict = ["--mode", "predict", "--checkpoint", export, "--input", photos / "1.png"]
    run(script, *predict, "--output", tmp_path)
    assert json.loads((tmp_path / "tags.jsonl").read_text())["tags"] == dict.fromkeys(COLOURS, 1.0)
    run(SCRIPT, *predict, code=2)


def test_mixup_keeps_the_asymmetric_loss(photos, trained, tmp_path):
    insertions = {
        '    add("--margin"': '    add("--share", 1.0, "of the first image", type=float)\n',
        "            with run.forward(net)": MIXUP,
    }
    script, losses = edited(tmp_path, insertions), {}
    for share in (1, 0.7):
        flags = ["--imgs_train", photos, "--share", share, "--stop_after", 3]
        run(script, *SMALL, *flags, "--out_dir", tmp_path / str(share))
        losses[share] = column(tmp_path / str(share), "loss")
    assert losses[1] == pytest.approx(column(trained, "loss")[:3], rel=1e-5)
    assert losses[0.7] != pytest.approx(losses[1], rel=1e-3) and 0 < max(losses[0.7]) < 10
