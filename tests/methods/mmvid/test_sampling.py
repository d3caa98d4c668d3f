"""Drawing tokens, mask-predict and autoregression."""

from argparse import Namespace

import pytest
import torch

from common.methods.mmvid import sampling
from common.methods.mmvid.sampling import draw_tokens, pass_schedule, remask_counts
from common.methods.mmvid.text import PAD
from tests.benchmarks import mmvid as benchmark
from tests.helpers import vector
from tests.methods.mmvid.test_script import SMALL, build, parse
from tests.methods.mmvid.test_vqgan import close


def test_mask_predict_schedules():
    inputs, expected, _ = vector("mmvid", "mask_predict_counts")
    args = parse()
    assert [remask_counts(slots, args, 22) for slots in inputs["free_tokens"]] == expected
    assert remask_counts(512, args, 80)[49:] == [32] * 31
    inputs, expected, tolerance = vector("mmvid", "mask_predict_noise")
    assert pass_schedule(Namespace(**inputs), "t", 8) == pytest.approx(expected, **tolerance)


def test_tokens_follow_their_probabilities():
    logits = torch.tensor([0.1, 0.2, 0.7]).log().expand(20_000, 3)
    cases = {"": [0.1, 0.2, 0.7], "--top_k 2": [0, 2 / 9, 7 / 9]}
    cases["--temperature 0.5"] = [1 / 54, 4 / 54, 49 / 54]
    for flags, expected in cases.items():
        tokens, confidence = draw_tokens(logits, 0, parse(flags), torch.Generator())
        close(tokens.bincount(minlength=3) / len(tokens), expected, {"abs": 0.01})
        torch.testing.assert_close(confidence.exp(), torch.tensor(expected)[tokens])
    assert draw_tokens(logits, 9, parse(), torch.Generator())[0].bincount()[0] > 5000


@torch.no_grad()
def spied_passes(flags, passes):
    """The result, the state after each later pass, and each pass's input and score."""
    args, calls, history = parse(f"{SMALL} --image_size 8 {flags}"), [], []
    model = build(args)
    fill = model.fill

    def spy(prefix, tokens, masked):
        logits = fill(prefix, tokens, masked)
        calls.append((tokens, masked, logits["rel"].sigmoid() + logits["vid"].sigmoid()))
        return logits

    model.fill, prefix = spy, torch.tensor([[1, 2, 3], [4, 5, PAD]])
    result = sampling.mask_predict(model, prefix, passes, args, torch.Generator(), history)
    assert result.shape == (2, 32) and result.max() < model.codes
    return result, history, calls


@pytest.mark.parametrize("passes", [1, 55])
def test_any_number_of_passes(passes):
    counts = [32, *remask_counts(32, parse(), passes - 1)]
    assert [int(masked[0].sum()) for _, masked, _ in spied_passes("", passes)[2]] == counts


def test_beams_start_alike_and_the_best_goes_on():
    result, history, calls = spied_passes("--mp_B 3", 6)
    for (after, chosen_mask), (tokens, masked, score) in zip(history, calls[1:], strict=True):
        tokens, masked = tokens.view(2, 3, -1), masked.view(2, 3, -1)
        assert (tokens == tokens[:, :1]).all() and (masked != masked[:, :1]).any()
        assert torch.equal(chosen_mask.bool(), masked[[0, 1], score.view(2, 3).argmax(1)])
        assert torch.equal(after[chosen_mask == 0], tokens[:, 0][chosen_mask == 0])
    assert torch.equal(result, history[-1][0])


def test_dynamic_sampling_keeps_each_clips_best_pass():
    result, history, calls = spied_passes("--pnag_dynamic", 200)
    assert len(history) < 199
    for clip in range(2):
        scores, best = [float(score[clip]) for *_, score in calls[1:]], 0
        for number, score in enumerate(scores):
            best = number if score > scores[best] and number - best <= 5 else best
        assert torch.equal(result[clip], history[best][0, clip])


@torch.no_grad()
def test_the_model_decides_which_sampler_runs():
    masked, causal, prefix = parse(SMALL), parse(f"{SMALL} --ar"), torch.tensor([[1, 2, 3]])
    for model in (build(masked), build(causal)):
        assert torch.equal(*(sampling.generate(model, prefix, a, 0) for a in (masked, causal)))


@pytest.mark.parametrize("flags", ["--top_k 1", "--num_targets 1"])
@torch.no_grad()
def test_the_key_value_cache_gives_the_same_tokens(flags):
    args = parse(f"{SMALL} --image_size 8 --ar --table_std 1 {flags}")
    model, prefix = build(args), torch.tensor([[1, 2, 3], [4, 5, PAD]])
    tokens = sampling.autoregress(model, prefix, args, torch.Generator())
    assert torch.equal(tokens, benchmark.without_cache(model, prefix, args, torch.Generator()))
    assert len(tokens.unique()) > 3
    if args.top_k:
        assert torch.equal(model({"prefix": prefix, "target": tokens})["msm"].argmax(-1), tokens)


@torch.no_grad()
def test_autoregression_rules_out_cudnns_attention():
    args = parse(f"{SMALL} --image_size 8 --ar")
    model, allowed, is_allowed = build(args), set(), torch.backends.cuda.cudnn_sdp_enabled
    model.transformer.register_forward_hook(lambda *_: allowed.add(is_allowed()))
    sampling.autoregress(model, torch.tensor([[1, 2, 3]]), args, torch.Generator())
    assert allowed == {False} and is_allowed()


@pytest.mark.parametrize("variant", ["", "--ar"])
@torch.no_grad()
def test_guidance_steers_away_from_the_empty_prompt_with_the_same_controls(variant):
    flags = f"{SMALL} {variant} --visual --table_std 1 --top_k 1 --mp_T 1 --text_seq_len 4"
    model, args = build(parse(flags), vocabulary=600), parse(f"{flags} --guidance 3")
    prefix = torch.tensor([[1, 2, 3, PAD, 4, 5, 6, 7], [4, 5, PAD, PAD, 0, 1, 2, 3]])
    empty = torch.cat([torch.tensor([model.text.row("null", 4)] * 2), prefix[:, 4:]], 1)
    model.vae.decode = lambda tokens: tokens.flatten(1)
    tokens = sampling.generate(model, prefix, args, 0)

    model.terms = {}  # no negatives
    inputs = {"target": tokens, "masked": torch.ones_like(tokens, dtype=bool)}
    prompted, plain = (model(inputs | {"prefix": each})["msm"] for each in (prefix, empty))
    assert torch.equal(tokens, (plain + 3 * (prompted - plain)).argmax(-1))
    assert not torch.equal(tokens, prompted.argmax(-1))


@torch.no_grad()
def test_no_guidance_at_all_samples_the_empty_prompt_in_every_pass():
    flags = f"{SMALL} --image_size 8 --table_std 1 --text_seq_len 4 --mp_T 4 --temperature 0.05"
    model, prefix = build(parse(flags), vocabulary=600), torch.tensor([[1, 2, 3, PAD]])
    model.transformer.resblocks[0].attn.out_proj.weight *= 30  # so that the prompt matters
    empty = torch.tensor([model.text.row("null", 4)])
    unguided = sampling.generate(model, prefix, parse(f"{flags} --guidance 0"), 0)
    assert torch.equal(unguided, sampling.generate(model, empty, parse(flags), 0))
    assert not torch.equal(unguided, sampling.generate(model, prefix, parse(flags), 0))
