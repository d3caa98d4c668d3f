"""The published YAML layout and flag spellings."""

import pytest
import yaml

from common.errors import UserError
from tests.methods.xkd.helpers import parse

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
        ("apply_cls_token: true", "apply_cls_token: false", "apply_cls_token must be True"),
        ("num_epochs: 400", "num_epochs: many", "xkd.yaml: --epochs"),
    ):
        path.write_text(NESTED.replace(old, new))
        with pytest.raises(UserError, match=message):
            parse("--config-file", path)
