"""The published flags and dalle.pt files, and CLIP's blocks."""

import re

import pytest
import torch

import train_mmvid as mmvid
from common import checkpoint
from common.errors import UserError
from common.methods.mmvid.model import SavedModel, Transformer
from common.methods.mmvid.published import load_clip_blocks
from common.methods.mmvid.text import PAD, Tokenizer
from common.precision import recompute
from tests.methods.mmvid.tools import build, parse

SMALL = "--image_size 4 --ch_mult 1 2 --num_targets 2 --text_seq_len 3 --dim 16 --heads 2"


def write_dalle(path, flags):
    model = build(parse(f"{SMALL} --depth 1 {flags}"), vocabulary=Tokenizer(["a b"]).size)
    hparams = {"insert_sep": model.args.insert_sep}
    torch.save({"hparams": hparams, "weights": model.state_dict()}, path)
    return path


def test_a_published_command_line():
    args = parse(
        "--name face --log_root /logs --image_text_folder /data --dataset vox --visual --fullvc "
        "--attr_mode image+video33 --num_visuals 4 --vc_mode face2_8x8 --use_html --fp16 "
        "--visual_aug_mode motion_color --which_vae vqgan1024 --which_tokenizer simple "
        "--rel_no_fully_masked --sample_every 7 --save_every_n_steps 0 --num_workers 3 "
        "--dist_url tcp://localhost:10001 --world_size 1 --multiprocessing_distributed"
    )
    assert args.controls == ["frame", "clip:0", "clip:3", "clip:6"]
    assert (args.out_dir, args.precision) == ("/logs/face", "fp16")
    assert (args.eval_every, args.save_every, args.workers, args.batch_size) == (7, 0, 3, 48)
    assert parse("--which_transformer openai_clip_text").dim == 512
    stage = parse("--mode train_vae --iters 5")
    assert (stage.iters, stage.batch_size, stage.learning_rate) == (5, 8, 1e-3)


def test_out_dir_wins_over_a_name():
    assert parse("--name foo --log_root /logs --out_dir /elsewhere").out_dir == "/elsewhere"


def test_published_test_commands(tmp_path):
    ignored = (
        "--use_cvae --test_mode shapes --eval_metric fvd_prd clip --save_codebook --amp --debug"
    )
    flags = f"{ignored} --no_debug --dalle_path {write_dalle(tmp_path / 'dalle.pt', '')}"
    flags += " --log_root /logs --name face --name_suffix _a"
    args = parse(f"{flags} --eval_mode long --t_repeat 3 --t_overlap 1 --description girl")
    assert (args.mode, args.long_mode, args.output) == ("predict", "long", "/logs/face_a/clips")
    assert {note.split()[0] for note in args._flags.notes} == set(re.findall(r"--\w+", ignored))
    assert parse(f"{flags} --eval_mode long --input a --mask_predict_steps 7").mp_T == 7
    assert parse(f"{flags} --long_mode long --input a --mask_predict_steps 7 --mp_T 9").mp_T == 9
    assert parse(f"{flags} --eval_mode eval").mode == parse(flags).mode == "eval"
    assert parse(f"{flags} --description girl --visual").mode == "predict"
    assert not parse(f"{flags} --description girl --visual").controls  # the weights have none


def test_published_weights_get_the_typed_template(tmp_path):
    dalle = write_dalle(tmp_path / "dalle.pt", "--attr_mode image+mask2")
    args = parse(
        f"--mode predict --input a --output b --attr_mode image+mask2 --dalle_path {dalle}"
    )
    assert args.mask_sep and not args.video_only and parse("--attr_mode image+mask2").video_only


def test_pretrained_blocks_keep_their_head_count_under_a_preset(tmp_path):
    def head_count(args):
        with torch.device("meta"):
            return mmvid.new_blocks(args).resblocks[0].heads

    path = write_dalle(tmp_path / "dalle.pt", "--dim 128 --heads 8")
    assert head_count(parse(f"--preset tiny --dalle_path {path}")) == 2
    clip = "--preset tiny --which_transformer openai_clip_visual --dim 768 --depth 12"
    assert [head_count(parse(flags)) for flags in (clip, f"{clip} --heads 3")] == [12, 3]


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


@pytest.mark.parametrize(
    ("variant", "added", "new_tables"),
    [
        ("", "--visual", {"visual_pos_emb"}),
        ("", "--attr_mode image+mask2 --use_separate_visual_emb", {"visual_pos_emb", "visual_emb"}),
        ("--ar", "--controls frame", set()),
    ],
)
def test_a_model_of_text_gains_controls(variant, added, new_tables, tmp_path):
    old = build(parse(f"{SMALL} --depth 1 {variant}"))
    weights = old.state_dict() | {name: torch.randn_like(x) for name, x in old.named_parameters()}
    torch.save({"weights": weights}, tmp_path / "dalle.pt")
    model = build(parse(f"--heads 2 --dalle_path {tmp_path}/dalle.pt {added}"))
    saved = SavedModel(tmp_path / "dalle.pt")
    saved.load_into(model, may_add=True)

    now = {name: x for name, x in model.state_dict().items() if not name.startswith("vae.")}
    changed = [name for name, x in now.items() if name not in weights or not x.equal(weights[name])]
    assert {name.split(".")[0] for name in changed} == new_tables


def test_an_autoregressive_model_gains_no_second_control(tmp_path):
    dalle = write_dalle(tmp_path / "dalle.pt", "--ar")
    model = build(parse(f"--dalle_path {dalle} --controls frame frame"), vocabulary=515)
    saved = SavedModel(dalle)
    with pytest.raises(UserError, match=r"3 of another shape .visual_emb"):
        saved.load_into(model, may_add=True)


def test_pruning_and_checkpointing_change_nothing():
    blocks, x, mask = Transformer(16, 2, 2), torch.randn(2, 7, 16), torch.rand(7, 7) < 0.8
    for kind in (mask | torch.eye(7, dtype=bool), "causal"):
        torch.testing.assert_close(blocks(x, kind, slice(3, 4)), blocks(x, kind)[:, 3:4])
    plain = torch.autograd.grad(blocks(x, "causal").sum(), list(blocks.parameters()))
    recompute(blocks.resblocks)
    lean = torch.autograd.grad(blocks(x, "causal").sum(), list(blocks.parameters()))
    torch.testing.assert_close(lean, plain)


@pytest.mark.slow
def test_blocks_from_timms_clip(tmp_path):
    import timm

    sizes = {"embed_dim": 32, "depth": 2, "num_heads": 2, "act_layer": "quick_gelu"}
    clip = timm.create_model("vit_base_patch32_clip_224", **sizes)
    for parameter in clip.parameters():
        parameter.data.normal_(0, 0.2)
    blocks, x, path = Transformer(32, 2, 2), torch.randn(2, 5, 32), tmp_path / "clip.safetensors"
    checkpoint.save_safetensors(path, clip.state_dict())
    load_clip_blocks(blocks, "visual", str(path))
    torch.testing.assert_close(blocks(x, torch.ones(5, 5, dtype=bool)), clip.blocks(x))
    with pytest.raises(UserError, match="--depth"):
        load_clip_blocks(Transformer(32, 3, 2), "visual", str(path))
    openai = {f"visual.transformer.{key}": value for key, value in blocks.state_dict().items()}
    openai |= {f"transformer.{key}": -value for key, value in blocks.state_dict().items()}
    checkpoint.save_safetensors(path, openai)
    for tower, sign in {"visual": 1, "text": -1}.items():
        load_clip_blocks(loaded := Transformer(32, 2, 2), tower, str(path))
        signed = {key: sign * value for key, value in loaded.state_dict().items()}
        torch.testing.assert_close(signed, dict(blocks.state_dict()))


@pytest.mark.slow
def test_blocks_from_hugging_faces_clip(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 2}
    sizes["num_hidden_layers"] = 1
    clip = transformers.CLIPModel(transformers.CLIPConfig(text_config=sizes, vision_config=sizes))
    blocks, x = Transformer(32, 1, 2), torch.randn(2, 5, 32)
    checkpoint.save_safetensors(path := tmp_path / "clip.safetensors", clip.state_dict())
    for tower, model in {"visual": clip.vision_model, "text": clip.text_model}.items():
        load_clip_blocks(blocks, tower, str(path))
        expected = model.encoder.layers[0](x, None)
        torch.testing.assert_close(blocks(x, torch.ones(5, 5, dtype=bool)), expected)
