"""The command line: published spellings, refusals and flags without effect."""

import pytest

import train_mmvid as mmvid
from common.errors import UserError
from common.methods.mmvid import vqgan_stage
from common.methods.mmvid.model import head_count
from tests.methods.mmvid.test_script import parse, published_model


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


@pytest.mark.parametrize("off", ["0", "false", "False"])
def test_resume_switched_off_leaves_the_vqgans_recipe(off):
    args = parse(f"--mode train_vae --resume {off}")
    assert (args.iters, args.batch_size, args.learning_rate) == (1600, 8, 1e-3)
    assert parse(f"--which_transformer openai_clip_text --resume {off}").dim == 512


def test_out_dir_wins_over_a_name():
    assert parse("--name foo --log_root /logs --out_dir /elsewhere").out_dir == "/elsewhere"


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--batch_size 1", "--negvc"),
        ("--batch_size 1 --negvc", "--vid_strategy_prob"),
        ("--msm_strategy_prob 1,2", "--msm_strategy_prob"),
        ("--msm_strategy_prob 1,-2,1,1", "--msm_strategy_prob"),
        ("--vid_strategy_prob 0,0,0,0", "--vid_strategy_prob"),
        ("--msm_bernoulli_prob 0.9,0.1", "--msm_bernoulli_prob"),
        ("--beta_msm 0 --beta_rel 0 --beta_vid 0", "--beta_msm"),
        ("--ar --beta_dis 1", "--beta_dis"),
        ("--ar --mp_B 2", "--mp_B"),
        ("--heads 5", "--heads"),
        ("--vc_mode mask_8x8", "--visual"),
        ("--controls clip:4", "--frame_num"),
        ("--controls clip:x", "--controls"),
        ("--controls frame --num_visuals 2", "--num_visuals"),
        ("--frame_num 2", "--num_targets"),
        ("--start_iter 3", "--dalle_path"),
        ("--text_emb_bottleneck 8", "--fixed_language_model"),
    ],
)
def test_flags_that_cannot_work(flags, named):
    with pytest.raises(UserError, match=named):
        parse(flags)


@pytest.mark.parametrize(
    ("flags", "idle"),
    [
        ("--ar --beta_rel 2 --vae_path x --n_embed 9 --ch 16", "beta_rel ch n_embed"),
        ("--disc_start 5 --dropout_vc 0.3", "disc_start dropout_vc"),
        ("--disc_start 5 --disc_weight 1 --dropout_vc 0.3 --visual", ""),
        ("--lr_scheduler_step_size 5 --lr_scheduler_warmup 5", "lr_scheduler_step_size"),
        ("--lr_scheduler steplr --lr_scheduler_warmup 5", "lr_scheduler_warmup"),
        ("--no_lr_decay --lr_scheduler steplr", "lr_scheduler"),
        ("--beta_vid 0 --vid_strategy_prob 1,0,0,0", "vid_strategy_prob"),
        ("--bpe_path x --bpe_merges 5", "bpe_merges"),
        ("--mode train_vae --dalle_path x --depth 3 --n_embed 9", "dalle_path depth"),
    ],
)
def test_flags_without_effect_are_named(flags, idle):
    assert sorted(note.split()[0][2:] for note in parse(flags)._flags.notes) == idle.split()


def test_pretrained_blocks_keep_their_head_count_under_a_preset(tmp_path):
    published_model(path := tmp_path / "dalle.pt", ar=False)
    assert head_count(parse(f"--preset tiny --dalle_path {path}")) == 2
    clip = "--preset tiny --which_transformer openai_clip_visual --dim 768 --depth 12"
    assert [head_count(parse(flags)) for flags in (clip, f"{clip} --heads 3")] == [12, 3]


def test_rel_is_off_when_all_prefixes_are_equal():
    assert list(mmvid.loss_weights(parse("--video_only"))) == ["msm", "vid"]
    assert "rel" in mmvid.loss_weights(parse("--video_only --visual"))


def test_a_first_stage_batch_that_does_not_split_names_its_own_flag(monkeypatch):
    monkeypatch.setattr(mmvid.distributed, "world_size", lambda: 16)
    with pytest.raises(UserError, match="--vae_batch_size"):
        vqgan_stage.first_stage(parse("--preset paper"), None)


def test_the_demo_has_its_own_preset_which_serves_both_models():
    args = mmvid.parse_args(["--ar"])
    assert (args.preset, args.image_size, args._flags.notes) == ("demo", 40, [])
