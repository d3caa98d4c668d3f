"""What published files need: their prompts, their [SEP] slot, and a CLIP that is no program."""

import zipfile

import pytest
import torch

import train_mmvid as mmvid
from common import checkpoint
from common.errors import UserError
from common.methods.mmvid.caption_files import read_prompts
from common.methods.mmvid.model import Transformer, load_clip_blocks
from common.methods.mmvid.text import PAD, Tokenizer
from common.methods.mmvid.vqgan import load_vqgan
from tests import helpers
from tests.methods.mmvid.test_data import add_frames, write
from tests.methods.mmvid.test_script import SMALL, build, parse


def write_dalle(path, flags):
    model = build(parse(f"{SMALL} --depth 1 {flags}"), vocabulary=Tokenizer(["a b"]).size)
    torch.save({"hparams": {"insert_sep": model.insert_sep}, "weights": model.state_dict()}, path)
    return path


def test_published_weights_get_the_typed_template(tmp_path):
    dalle = write_dalle(tmp_path / "dalle.pt", "--attr_mode image+mask2")
    flags = f"--mode predict --input template --output {tmp_path} --attr_mode image+mask2"
    assert read_prompts(parse(f"{flags} --dalle_path {dalle}"))[0].text == "template"

    ours = tmp_path / "ours.safetensors"
    trained = parse("--attr_mode image+mask2")
    stored = {"method": "mmvid", "video_only": trained.video_only}
    checkpoint.save_safetensors(ours, {}, args=stored)
    assert read_prompts(parse(f"{flags} --checkpoint {ours}"))[0].text == "a video"


@pytest.mark.parametrize("mask_sep", [False, True])
def test_the_sep_slot_without_a_control(mask_sep):
    model = build(parse(f"{SMALL} --depth 1 --controls frame frame --insert_sep"))
    model.mask_sep = mask_sep
    prefix = torch.ones(3, 3 + 2 * 4, dtype=torch.long)
    prefix[1, 3:7] = PAD  # one control of the two
    prefix[2, 3:] = PAD
    mask, sep = model.codes, model.codes + 1
    ids = torch.tensor([[sep, sep], [sep, sep], [mask if mask_sep else sep] * 2])
    assert torch.equal(model.embed_prefix(prefix)[:, [8, 13]], model.image_emb(ids))


@pytest.mark.slow
def test_the_sep_rule_follows_the_weights(tmp_path):
    def masks_sep(path):
        return parse(f"--mode eval --checkpoint {path}").mask_sep

    dalle = write_dalle(tmp_path / "dalle.pt", "--visual --insert_sep")
    assert masks_sep(dalle) and not parse("--visual --insert_sep").mask_sep
    write(tmp_path / "merges.txt", "a b\n")
    export = tmp_path / "model.safetensors"
    flags = f"--dalle_path {dalle} --bpe_path {tmp_path}/merges.txt"
    mmvid.export(parse(f"--mode export {flags} --output {export}"))
    assert masks_sep(export)

    for number in range(4):
        add_frames(tmp_path / "set" / str(number), number, count=2)
    folder = tmp_path / "run"
    tuning = f"--preset tiny --image_text_folder {tmp_path}/set --video_only --dalle_path {export}"
    tuning += f" --iters 2 --batch_size 2 --n_sample 0 --out_dir {folder}"
    helpers.run("train_mmvid.py", *tuning.split(), "--stop_after", 1)
    assert masks_sep(folder)

    file = checkpoint.find(folder, best=False)
    saved = checkpoint.load(file)
    del saved["args"]["mask_sep"]  # a run from before the flag
    checkpoint.save(file, saved)
    helpers.run("train_mmvid.py", *tuning.split())
    assert helpers.newest(folder)["step"] == 2
    assert helpers.newest(folder)["args"]["mask_sep"] is False


def test_a_torchscript_clip_is_refused_by_name(tmp_path):
    path = tmp_path / "ViT-B-32.pt"
    with zipfile.ZipFile(path, "w") as archive:
        for name in ("data.pkl", "constants.pkl", "code/__torch__.py"):
            archive.writestr(f"ViT-B-32/{name}", "")
    remedy = r"is a TorchScript archive.*state_dict"
    for flag in ("mode eval --checkpoint", "resume", "dalle_path"):
        with pytest.raises(UserError, match=remedy):
            parse(f"--{flag} {path}")
    with pytest.raises(UserError, match=remedy):
        load_vqgan(path, 8)
    with pytest.raises(UserError, match=remedy):
        load_clip_blocks(Transformer(8, 1, 1), "visual", str(path))
