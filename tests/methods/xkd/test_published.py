"""The published YAML layout, flag spellings and checkpoint."""

import pytest
import torch
import yaml

import train_xkd as xkd
from common import checkpoint
from common.errors import UserError
from common.methods.xkd.published import read_backbones
from common.resume import settings
from tests.methods.xkd.helpers import parse, save_as_published

SMALL = ["--preset", "tiny", "--encoder", "8,1,2", "--head", 4, 4, 4]
NESTED = """
name: xkd
num_workers: 6
apex: false
sync_bn: true
progress: {print_freq: 7}
dataset:
  batch_size: 128
  audio_fps: 16000.
  train:
    clips_per_video: 2
    vid_aug_kwargs:
      temporal_ratio: 2
      num_local_views: 2
      global: {crop_scale: [0.3, 1.], p_gray: 0.1}
      local: {color: [0.1, 0.2, 0.3, 0.05]}
    aud_aug_kwargs: {num_local_views: 2, local: {vol: 0.3, time_scale: [0.7, 1.2]}}
hyperparams:
  num_epochs: 400
  optimizer: {name: adamw, betas: [0.8, 0.9]}
  lr: {base_lr: 2e-4, warmup_epochs: 5}
  weight_decay: {base: 0.1, final: 0.2, warmup_epochs: 0}
  aud_ema: {base: 0.99, final: 1}
model:
  name: XKD_MAS
  kwargs: {teacher_cfg: large_encoder, student_cfg: large_encoder, apply_cls_token: true,
           projector_cfg: 1024-gelu-3-128-4096-norm3}
  audio_temp_kwargs: {teacher_temp: 0.05, warmup_teacher_temp_epochs: 3}
  fwd_kwargs: {vid_mask_ratio: 0.9, cm_attn_mode: softmax}
"""


def test_the_published_yaml(tmp_path, monkeypatch):
    path = tmp_path / "xkd.yaml"
    path.write_text(NESTED)
    monkeypatch.setenv("NNODES", "2")
    args = parse("-c", path, "--data-dir", "x", "--nproc", 2, "--epochs", 9, "--db", "kinetics400")
    expected = yaml.safe_load("""{
        workers: 3, precision: fp32, log_every: 7, batch_size: 256, clips_per_video: 2, epochs: 9,
        video_temporal_ratio: 2, audio_temporal_ratio: 4, local_views: 2, global_p_gray: 0.1,
        global_crop_scale: [0.3, 1], local_color: [0.1, 0.2, 0.3, 0.05], local_vol: 0.3,
        time_scale: [0.7, 1.2], betas: [0.8, 0.9], base_lr: 0.0002, warmup_epochs: 5,
        weight_decay: 0.1, weight_decay_final: 0.2, audio_ema: 0.99, video_ema: 0.997, variant: MAS,
        encoder: large_encoder, head: [1024, 128, 4096], audio_teacher_temp: 0.05,
        video_teacher_temp: 0.11, audio_temp_epochs: 3, video_mask_ratio: 0.9, cm_attn_mode: softmax
    }""")
    assert {name: getattr(args, name) for name in expected} == expected
    assert f"{path}: no effect: name, sync_bn" in args._flags.notes
    for old, new, message in (
        ("student_cfg: large", "student_cfg: base", "student_cfg is base_encoder, but"),
        ("apply_cls_token: true", "apply_cls_token: false", "apply_cls_token must be true"),
        ("num_epochs: 400", "num_epochs: many", "xkd.yaml: --epochs"),
    ):
        path.write_text(NESTED.replace(old, new))
        with pytest.raises(UserError, match=message):
            parse("--config-file", path)


def parse_yaml(folder, text, *flags):
    (folder / "xkd.yaml").write_text(text)
    return parse("-c", folder / "xkd.yaml", "--preset", "paper", *flags)


@pytest.mark.parametrize(
    ("video", "audio", "flags", "expected"),
    [
        (3, 1, [], (3, 1)),
        (0, 2, [], (0, 2)),
        (3, 1, ["--local_views", 2], (2, 1)),
        (1, 1, ["--local_views", 2], (2, 2)),
    ],
)
def test_each_modality_has_its_count_of_views(video, audio, flags, expected, tmp_path):
    entries = [f"vid_aug_kwargs: {{num_local_views: {video}}}"]
    entries += [f"aud_aug_kwargs: {{num_local_views: {audio}}}"]
    for order in (entries, entries[::-1]):
        args = parse_yaml(tmp_path, "\n".join(order), *flags)
        assert (args.local_views, args.audio_local_views) == expected


def test_num_node_gives_the_batch_on_any_cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("NNODES", "2")
    assert parse_yaml(tmp_path, NESTED + "num_node: 3").batch_size == 384
    assert parse_yaml(tmp_path, NESTED + "num_node: 3", "--batch_size", 8).batch_size == 8
    for count in ("0", "1.5", "two"):
        with pytest.raises(UserError, match=f"num_node cannot be {count}"):
            parse_yaml(tmp_path, f"{NESTED}num_node: {count}")


@pytest.mark.parametrize("variant", ["XKD", "MAS", "MATS"])
def test_the_real_files_give_the_variants_defaults(variant, real_data):
    name = "xkd.yaml" if variant == "XKD" else f"xkd_{variant.lower()}.yaml"
    path = real_data / "published_formats/xkd" / name
    args = parse("-c", path, "--data_dir", "x", "--nproc", 4)
    defaults = parse("--variant", variant, "--data_dir", "x", "--nproc", 4)
    expected = settings(defaults) | {"audio_local_views": 1, "workers": 16}
    expected |= {"audio_clip_duration": 4, "weight_decay_final": 0.3}
    if variant != "MAS":
        expected |= {"video_warmup_teacher_temp": 0.1, "audio_warmup_teacher_temp": 0.07}
    assert settings(args) == expected
    assert (args.batch_size, args.local_views) == (256, 1 if variant == "XKD" else 3)


def random_model(variant):
    model = xkd.XKD(parse(*SMALL, "--variant", variant))
    for weight in model.parameters():
        weight.data.normal_()
    return model


@pytest.mark.parametrize(
    ("variant", "layout"),
    [
        ("XKD", "module.{short}_{role}.backbone."),
        ("MAS", "{role}_{modality}."),
        ("MATS", "module.{role}.{short}_encoder."),
    ],
)
def test_a_published_checkpoint_gives_its_backbones(variant, layout, tmp_path):
    model = random_model(variant)
    path = save_as_published(model.state_dict(), tmp_path, layout)
    for read_as in {"XKD", variant}:
        flags = ["--checkpoint", path, "--output", tmp_path / read_as, "--variant", read_as]
        xkd.export(parse(*SMALL, "--mode", "export", *flags))
        for role, networks in (("student", model.students), ("teacher", model.teachers)):
            for modality, network in networks.items():
                saved = checkpoint.load(tmp_path / read_as / f"{modality}_{role}.safetensors")
                expected = network.backbone.state_dict()
                torch.testing.assert_close(saved["model"], expected, rtol=0, atol=0)

    started = random_model(variant)
    started.args.init = [path]
    xkd.start(started.students, started.args)
    expected = model.students["audio"].backbone.cls_token
    assert started.students["audio"].backbone.cls_token.equal(expected)


def test_published_checkpoints_that_cannot_serve(tmp_path):
    model = random_model("MAS")
    path = save_as_published(model.state_dict(), tmp_path)
    args = parse(*SMALL, "--mode", "eval", "--checkpoint", path, "--variant", "MATS")
    with pytest.raises(UserError, match=r"the teachers in .* overwrite each other"):
        xkd.restore(args)

    torch.save(model.students["video"].backbone.state_dict(), path)
    with pytest.raises(UserError, match="--mode eval needs a training checkpoint"):
        xkd.restore(args)
    save_as_published(model.state_dict(), tmp_path, "{short}_{role:.1}.")
    with pytest.raises(UserError, match="which backbone is the student"):
        read_backbones(path, "student")
