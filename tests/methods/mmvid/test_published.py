"""What published files need: their prompts, their [SEP] slot, and a CLIP that is no program."""

import zipfile

import pytest
import torch

import train_mmvid as mmvid
from common import checkpoint
from common.errors import UserError
from common.methods.mmvid.caption_files import read_prompts
from common.methods.mmvid.frozen import SavedModel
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
    mmvid.export_model(parse(f"--mode export {flags} --output {export}"))
    assert masks_sep(export)

    for number in range(4):
        add_frames(tmp_path / "set" / str(number), number, count=2)
    folder = tmp_path / "run"
    tuning = f"--preset tiny --image_text_folder {tmp_path}/set --video_only --dalle_path {export}"
    tuning += f" --iters 2 --batch_size 2 --n_sample 0 --out_dir {folder}"
    helpers.run("train_mmvid.py", *tuning.split(), "--stop_after", 1)
    assert masks_sep(folder)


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


TEST_FLAGS = """--use_cvae --test_mode shapes --eval_metric fvd_prd clip --pc_mode x
    --save_codebook --transformer_path x --amp --truncate_captions --slow --pnag_argmax"""


def test_published_test_commands(tmp_path):
    dalle = write_dalle(tmp_path / "dalle.pt", "")
    flags = f"{TEST_FLAGS} --no_debug --dalle_path {dalle}"
    flags += " --log_root /logs --name face --name_suffix _a"
    args = parse(f"{flags} --eval_mode long --t_repeat 3 --t_overlap 1 --description girl")
    assert (args.mode, args.long_mode, args.output) == ("predict", "long", "/logs/face_a/clips")
    idle = {note.split()[0] for note in args._flags.notes}
    assert idle == {word for word in TEST_FLAGS.split() if word.startswith("--")}
    assert parse(f"{flags} --eval_mode long --input a --mask_predict_steps 7").mp_T == 7
    assert parse(f"{flags} --long_mode long --input a --mask_predict_steps 7 --mp_T 9").mp_T == 9
    assert parse(f"{flags} --eval_mode eval").mode == parse(flags).mode == "eval"
    assert parse(f"{flags} --description girl --visual").mode == "predict"
    assert not parse(f"{flags} --description girl --visual").controls  # the weights have none
    with pytest.raises(UserError, match="--eval_mode long needs --description"):
        parse(f"{flags} --eval_mode long")
    assert parse(f"{flags} --eval_mode other --input a").long_mode is None
    args = parse(f"--mode train {flags} --eval_mode long --long_mode interp")
    assert (args.mode, args.long_mode) == ("train", None)
    idle = {note.split()[0] for note in args._flags.notes}
    assert {"--eval_mode", "--no_debug", "--long_mode", "--name_suffix"} <= idle


@pytest.mark.parametrize(
    ("variant", "added", "new_tables"),
    [
        ("", "--visual", {"visual_pos_emb"}),
        ("", "--attr_mode image+mask2 --use_separate_visual_emb", {"visual_pos_emb", "visual_emb"}),
        ("--ar", "--controls frame", set()),
        ("--ar", "--controls frame frame", {"visual_pos_emb", "visual_emb", "to_logits"}),
    ],
)
def test_a_model_of_text_gains_controls(variant, added, new_tables, tmp_path):
    old = build(parse(f"{SMALL} --depth 1 {variant}"))
    weights = old.state_dict() | {name: torch.randn_like(x) for name, x in old.named_parameters()}
    torch.save({"weights": weights}, tmp_path / "dalle.pt")
    model = build(parse(f"--heads 2 --dalle_path {tmp_path}/dalle.pt {added}"))
    saved = SavedModel(tmp_path / "dalle.pt")
    saved.add_control_tables(model)
    saved.load_into(model)

    now = {name: x for name, x in model.state_dict().items() if not name.startswith("vae.")}
    changed = [name for name, x in now.items() if name not in weights or not x.equal(weights[name])]
    assert {name.split(".")[0] for name in changed} == new_tables
    if variant:  # every old id keeps its embedding and its output
        old.load_state_dict(weights)
        assert model.visual_emb.weight[:20].equal(old.visual_emb.weight)
        states = torch.randn(3, 16)
        for segment, size in old.segments.items():
            found = model.logits(states, segment)[:, :size]
            torch.testing.assert_close(found, old.logits(states, segment))
