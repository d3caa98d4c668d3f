"""KID and the perceptual loss."""

import json

import pytest
import timm
import torch
from safetensors.torch import save_file
from torchvision.transforms.v2.functional import gaussian_blur

from common.data.files import list_files
from common.errors import UserError
from common.methods.mmvid import features
from common.methods.mmvid.footage import Footage
from tests.helpers import assert_same_run, column, read_rows
from tests.methods.mmvid.test_runs import data, run  # noqa: F401


def write_backbone(folder, name="test_resnet", seed=0):
    torch.manual_seed(seed)
    folder.mkdir(exist_ok=True)
    model = timm.create_model(name)
    save_file(model.state_dict(), folder / "model.safetensors")
    config = {"architecture": name, "pretrained_cfg": model.pretrained_cfg}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def test_worked_values():
    x, y = torch.tensor([[0.0], [1]]), torch.tensor([[1.0], [2]])
    assert features.kid(x, y) == 9.5
    assert features.kid(x, y, paired=True) == 1 + 27 - (1 + 8)
    for count, spread in ((256, 0.01), (2048, 0.001)):
        assert abs(features.kid(*torch.randn(2, count, 400))) < spread


def test_kid_is_unbiased_if_pairs_share_a_prefix():
    def mean(paired):
        torch.manual_seed(0)
        draws = (torch.randn(16, 8) + 0.3 * torch.randn(2, 16, 8) for _ in range(500))
        return sum(features.kid(x, y, paired) for x, y in draws) / 500

    assert abs(mean(paired=True)) < 0.03 and mean(paired=False) < -0.5


@pytest.mark.slow
def test_kid_rises_for_blurred_and_for_shuffled_frames(real_data):
    try:
        backbone = features.FrozenBackbone("resnet18.a1_in1k", "--kid_backbone", 64)
    except UserError as error:
        pytest.skip(str(error))
    paths = list_files(real_data / "grid_av/train", {".mp4"}, "")[::3]
    footage = Footage(paths, [75] * len(paths), 64)
    clips = torch.stack([footage.read(index, range(16, 48, 4)) for index in range(len(paths))])
    real, others = features.clip_features(backbone, clips[::2]), clips[1::2]
    shuffled = torch.stack([clip[torch.randperm(8)] for clip in others])
    plain, *worse = (
        features.kid(real, features.clip_features(backbone, changed))
        for changed in (others, shuffled, gaussian_blur(others, [5, 5], [1.0, 1.0]))
    )
    assert min(worse) > 5 * abs(plain)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_the_perceptual_loss_grows_with_blur_and_trains_only_the_image(name, tmp_path):
    source = write_backbone(tmp_path, name)
    state = torch.get_rng_state()
    backbone = features.FrozenBackbone(source, "--perceptual", 40)
    assert torch.get_rng_state().equal(state)
    real = 2 * torch.rand(2, 3, 40, 40) - 1
    blurred = [gaussian_blur(real, [7, 7], [sigma] * 2).requires_grad_() for sigma in (0.4, 2.0)]
    same, little, much = (features.perceptual_loss(backbone, x, real) for x in [real, *blurred])
    assert 0 == same < little < much
    much.backward()
    assert blurred[1].grad.any() and all(p.grad is None for p in backbone.parameters())


@pytest.mark.slow
def test_both_on_the_command_line(data, tmp_path):  # noqa: F811
    backbone, one, two = write_backbone(tmp_path / "net"), tmp_path / "one", tmp_path / "two"
    flags = [*data, "--iters", 2, "--perceptual", backbone, "--perceptual_weight", 0.5]
    run(*flags, "--kid_backbone", backbone, "--out_dir", one)
    row = read_rows(one / "vqgan")[1]
    assert row["loss"] == pytest.approx(row["pixel"] + row["codebook"] + 0.5 * row["perceptual"])
    last = read_rows(one)[-1]
    assert len({last[f"val/{name}"] for name in ("kid", "kid_reconstructed", "kid_real")}) == 3
    assert run("--mode", "eval", "--checkpoint", one).metrics | {"step": 2} == last

    run(*flags, "--kid_backbone", backbone, "--out_dir", two, "--nproc", 2)
    assert read_rows(two)[-1] == pytest.approx(last, rel=1e-3, abs=1e-6)
    assert column(two / "vqgan", "loss") == pytest.approx(column(one / "vqgan", "loss"), rel=1e-4)

    alone = [*flags, "--mode", "train_vae", "--iters", 4, "--learning_rate", 1e-3]
    run(*alone, "--out_dir", tmp_path / "alone", "--stop_after", 2)
    write_backbone(tmp_path / "net", seed=1)
    assert "--perceptual" in run("--resume", tmp_path / "alone", code=2).stderr
    write_backbone(tmp_path / "net")
    run("--resume", tmp_path / "alone")
    assert_same_run(one / "vqgan", tmp_path / "alone")

    (tmp_path / "net").rename(tmp_path / "gone")
    asked = ["--mode", "eval", "--checkpoint", one]
    assert "--kid_backbone" in run(*asked, code=2).stderr
    assert "val/kid" not in run(*asked, "--kid_backbone", "none").metrics
