"""The VQGAN and its losses, and KID."""

import copy
import sys
import types

import numpy as np
import pytest
import torch
from torchvision.transforms.v2.functional import gaussian_blur

import train_mmvid as mmvid
from common import checkpoint
from common.errors import UserError
from common.methods.mmvid.model import FrozenBackbone
from common.methods.mmvid.vqgan import VQGAN, ResBlock, load_vqgan
from common.methods.mmvid.vqgan_stage import (
    PatchGAN,
    adaptive_weight,
    perceptual_loss,
    pooled_mean,
    restart_codes,
)
from common.precision import recompute
from tests.helpers import vector
from tests.methods.mmvid.tools import close, formula, small, write_backbone


def test_reference_values():
    inputs, expected, tolerance = vector("mmvid", "vqgan_tiny")
    model = small(ch=32, attn_resolutions=[4], embed_dim=4, norm_groups=32)
    weights = {key: formula(key, value.shape) for key, value in model.state_dict().items()}
    model.load_state_dict(weights)
    assert len(weights) == expected["tensors"]
    assert sum(value.numel() for value in weights.values()) == expected["parameters"]
    pixels = ((7 * torch.arange(192) ** 2 + 3) % 256).byte().view(1, 3, 8, 8)
    close(model(pixels / 127.5 - 1)[3][0, 0], expected["latent_channel0"], tolerance)
    assert model.encode(pixels).tolist() == [expected["ids"]]
    decoded = model.decode(torch.tensor([inputs["decode_ids"]]))[0, :, 3] / 255
    close(decoded, expected["decoded_row3_rgb"], {"abs": 0.5 / 255 + tolerance["abs"]})


def test_quantiser_values_and_gradients():
    inputs, expected, tolerance = vector("mmvid", "quantiser")
    model, z = small(n_embed=4, embed_dim=2), torch.tensor(inputs["z_bchw"], requires_grad=True)
    model.quantize.embedding.weight.data = torch.tensor(inputs["codebook"])
    codes, ids, loss = model.nearest_codes(z)
    assert ids.flatten().tolist() == expected["ids"]
    close(codes, expected["z_q"], tolerance)
    close(loss, expected["loss"], tolerance)
    assert torch.autograd.grad(codes.sum(), z)[0].eq(1).all()  # straight through
    loss.backward()
    close(z.grad, expected["legacy"]["grad_z"], tolerance)
    close(model.quantize.embedding.weight.grad, expected["legacy"]["grad_codebook"], tolerance)


def test_hinge_loss():
    inputs, expected, tolerance = vector("mmvid", "hinge_loss")
    critic = PatchGAN(1)
    critic.main = torch.nn.Identity()
    close(critic(torch.tensor(inputs["real"]), torch.tensor(inputs["fake"])), expected, tolerance)


@pytest.mark.parametrize(("side", "millions"), [(128, 68.2), (256, 72.1)])
def test_published_sizes(side, millions):
    with torch.device("meta"):
        model = VQGAN(mmvid.parse_args(["--preset=paper", f"--image_size={side}"]))
    assert len(model.state_dict()) == 343
    assert round(sum(p.numel() for p in model.parameters()) / 1e6, 1) == millions


def test_a_lightning_checkpoint_is_built_from_its_keys(tmp_path, monkeypatch):
    model = small(ch=32, ch_mult=(1, 1, 2), attn_resolutions=[2], norm_groups=32)
    module = types.ModuleType("lightning_callbacks")
    module.Callback = type("Callback", (), {"__module__": module.__name__})
    callback = module.Callback()
    callback.best = 0.5
    weights = model.state_dict() | {"loss.discriminator.main.0.weight": torch.zeros(1)}
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        state = {"state_dict": weights, "callbacks": {module.Callback: callback}}
        torch.save(state, tmp_path / "last.ckpt")
    loaded = load_vqgan(tmp_path / "last.ckpt", 16)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    assert not any(p.requires_grad for p in loaded.parameters())
    with pytest.raises(UserError, match="multiple of 4"):
        load_vqgan(tmp_path / "last.ckpt", 18)

    del weights["decoder.up.2.attn.0.q.bias"]
    torch.save({"state_dict": weights}, tmp_path / "partial.ckpt")
    torch.save({"state_dict": {"a": torch.zeros(1)}}, tmp_path / "other.ckpt")
    (tmp_path / "text.ckpt").write_text("hello")
    problems = {"partial": "1 missing", "other": "holds no VQGAN", "text": "not a checkpoint"}
    for name, message in problems.items():
        with pytest.raises(UserError, match=message):
            load_vqgan(tmp_path / f"{name}.ckpt", 16)


def test_our_files_keep_the_norm_groups(tmp_path):
    model, images = small(norm_groups=2), torch.randn(2, 3, 8, 8)
    checkpoint.save_safetensors(tmp_path / "vae.safetensors", model.state_dict())
    assert torch.equal(load_vqgan(tmp_path / "vae.safetensors", 8)(images)[0], model(images)[0])


def test_autocast_does_not_change_tokens():
    model, pixels = small(), torch.randint(256, (2, 3, 3, 8, 8), dtype=torch.uint8)
    with torch.autocast("cpu", torch.bfloat16):
        tokens = model.encode(pixels)
    assert tokens.shape == (2, 3, 16) and torch.equal(tokens, model.encode(pixels))


def test_checkpointing_keeps_the_gradients():
    plain, images = small(), torch.randn(2, 3, 8, 8)
    lean = copy.deepcopy(plain)
    recompute(each for each in lean.modules() if isinstance(each, ResBlock))
    for model in (plain, lean):
        made, loss, *_ = model(images)
        (made.square().mean() + loss).backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (plain, lean)))


def test_only_unused_codes_restart():
    model, counts = small(), torch.tensor([0, 3, 3, 5]).bincount(minlength=16)
    before, used = model.quantize.embedding.weight.clone(), counts > 0
    restart_codes(model, counts, torch.full((2, 3, 2, 2), 7.0), np.random.default_rng(0))
    after = model.quantize.embedding.weight
    assert torch.equal(after[used], before[used])
    assert (after[~used] - 7).abs().max() < 0.05 and len(after[~used].unique(dim=0)) == 13
    assert not counts.any()


def test_each_adversarial_loss_trains_one_network():
    model, critic, images = small(), PatchGAN(4), torch.randn(2, 3, 24, 24)
    assert {key.split(".")[1] for key in critic.state_dict()} == set("0 2 3 5 6 8 9 11".split())
    made = model(images)[0]
    critic(images, made).backward()
    assert all(p.grad is None for p in model.parameters())
    assert all(p.grad is not None for p in critic.parameters())
    critic.zero_grad()
    pixel, fooling = (made - images).abs().mean(), critic.generator_loss(made)
    last = model.decoder.conv_out.weight
    norms = [torch.autograd.grad(v, last, retain_graph=True)[0].norm() for v in (pixel, fooling)]
    torch.testing.assert_close(adaptive_weight(pixel, fooling, model), norms[0] / (norms[1] + 1e-4))
    fooling.backward()
    assert last.grad.any() and all(p.grad is None for p in critic.parameters())


@pytest.mark.slow
def test_a_step_never_reads_the_device():
    with torch.device("meta"):
        model, critic = small(), PatchGAN(4)
        counts, images = torch.zeros(16), torch.zeros(2, 3, 24, 24)
    made, loss, _, latents = model(images)
    fooling = critic.generator_loss(made)
    weight = adaptive_weight(made.mean(), fooling, model)
    (loss + weight * fooling + critic(images, made)).backward()
    restart_codes(model, counts, latents, np.random.default_rng(0))
    assert all(p.grad is not None for p in [*model.parameters(), *critic.parameters()])


@pytest.mark.slow
def test_the_discriminator_can_join_a_compiled_run():
    model, images = small(ch_mult=(1,)), torch.randn(2, 3, 4, 4)
    recompute(each for each in model.modules() if isinstance(each, ResBlock))
    model.decoder.conv_out.forward = torch.compiler.disable(model.decoder.conv_out.forward)
    model.compile(backend="aot_eager")
    model(images)[0].mean().backward()  # a step before --disc_start
    made = model(images)[0]
    weight = adaptive_weight(3 * made.sum(), made.sum(), model)
    made.mean().backward()
    assert float(weight) == pytest.approx(3, rel=1e-3)


def test_the_interval_of_a_pooled_mean_is_that_of_resampling_whole_videos():
    torch.manual_seed(0)
    counts = torch.randint(1, 30, [200])
    sums = counts * (torch.rand(200) + counts / 20).double()
    mean, low, high = pooled_mean("loss", sums, counts).values()
    drawn = torch.randint(200, [4000, 200])
    means = sums[drawn].sum(1) / counts[drawn].sum(1)
    assert mean == pytest.approx(float(sums.sum() / counts.sum()))
    assert [low, high] == pytest.approx(np.quantile(means, [0.025, 0.975]), abs=0.005)


def test_a_share_of_videos_that_are_all_right_still_has_an_interval():
    counts = torch.tensor([4.0] * 9 + [0])
    share, low, high = pooled_mean("acc", counts, counts, is_share=True).values()
    assert (share, low, high) == pytest.approx((1, 0.701, 1), abs=1e-3), "of nine videos"


def test_kids_worked_values():
    x, y = torch.tensor([[0.0], [1]]), torch.tensor([[1.0], [2]])
    assert mmvid.kid(x, y) == 9.5
    assert mmvid.kid(x, y, paired=True) == 1 + 27 - (1 + 8)
    for count, spread in ((256, 0.01), (2048, 0.001)):
        assert abs(mmvid.kid(*torch.randn(2, count, 400))) < spread


def test_kid_is_unbiased_if_pairs_share_a_prefix():
    def mean(paired):
        torch.manual_seed(0)
        draws = (torch.randn(16, 8) + 0.3 * torch.randn(2, 16, 8) for _ in range(500))
        return sum(mmvid.kid(x, y, paired) for x, y in draws) / 500

    assert abs(mean(paired=True)) < 0.03 and mean(paired=False) < -0.5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_the_perceptual_loss_grows_with_blur_and_trains_only_the_image(name, tmp_path):
    source = write_backbone(tmp_path, name)
    backbone = FrozenBackbone(source, "--perceptual", 40)
    real = 2 * torch.rand(2, 3, 40, 40) - 1
    blurred = [gaussian_blur(real, [7, 7], [sigma] * 2).requires_grad_() for sigma in (0.4, 2.0)]
    same, little, much = (perceptual_loss(backbone, x, real) for x in [real, *blurred])
    assert 0 == same < little < much
    much.backward()
    assert blurred[1].grad.any() and all(p.grad is None for p in backbone.parameters())
