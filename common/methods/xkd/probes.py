"""Scores for features that were trained without labels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common import intervals
from common.errors import UserError
from common.loader import Batch, gather
from common.methods.xkd.data import MODALITIES, Pair, PlainClips
from common.precision import evaluating


def encode(model: Any, clips: PlainClips, with_logits: bool) -> dict[str, Tensor]:
    """What the script's `XKD` makes of every clip: a row a clip, on the CPU of every rank.

    "video" and "audio" are the students' features. The keys that name a network are its logits.
    """

    def encode_batch(batch: Batch) -> Batch:
        inputs = clips.inputs(batch)
        rows = {"index": batch["index"], "label": batch["label"]}
        for modality, student in model.student.items():
            rows[modality] = student.backbone.features(inputs[modality])  # [B, D]
        if with_logits:
            for modality, logits in model.teach(inputs).items():
                rows[f"{modality}_teacher"] = logits  # [B, K]
                rows[f"{modality}_student"] = model.student[modality].head(rows[modality])
        return rows

    with evaluating(model, model.args):
        return gather(map(encode_batch, clips.loader))


def entropies(targets: Pair, means: Pair) -> dict[str, Tensor]:
    """The mean entropy of the targets [B, K], and the entropy of their mean [K].

    The two are equal if all clips get the same target, which means that a teacher has collapsed.
    """

    def entropy(probabilities: Tensor) -> Tensor:
        return torch.special.entr(probabilities).sum(-1).mean()

    return {
        "entropy_video": entropy(targets["video"]),
        "entropy_audio": entropy(targets["audio"]),
        "batch_entropy_video": entropy(means["video"]),
        "batch_entropy_audio": entropy(means["audio"]),
    }


def pair_gap(student: Tensor, targets: Tensor, temperature: float) -> float:
    """The distillation loss over all mismatched pairs, less that over the true pairs."""
    clips = len(student)
    log_p = (student / temperature).log_softmax(-1)  # [clips, K]
    true_pairs = -(targets * log_p).sum(1).mean()
    all_pairs = -(targets.mean(0) * log_p.mean(0)).sum()
    # One in `clips` of all pairs is a true one. The factor takes those out.
    return float(all_pairs - true_pairs) * clips / max(clips - 1, 1)


def lucky_gap(student: Tensor, targets: Tensor, temperature: float) -> float:
    """A `pair_gap` beyond luck: half of what the student loses, over all pairs, to the best guess
    that ignores the clip. An untrained model's gap has either sign, and grows with that loss."""
    log_p = (student / temperature).log_softmax(-1)  # [clips, K]
    mean_target = targets.mean(0)  # [K]
    all_pairs = -(mean_target * log_p.mean(0)).sum()
    best_guess = torch.special.entr(mean_target).sum()
    return max(float(all_pairs - best_guess) / 2, 0.01)  # after a collapse, the two are equal


def retrieval(video: Tensor, sound: Tensor, labels: Tensor) -> dict[str, float]:
    """Recall by the cosine of centred logits [clips, K]. A hit is a clip of the same label."""
    video = F.normalize(video - video.mean(0), dim=1)
    sound = F.normalize(sound - sound.mean(0), dim=1)
    similarity = sound @ video.T  # [sounds, videos]

    def recall(scores: Tensor, k: int) -> float:
        nearest = scores.topk(min(5, len(labels))).indices  # one ranking, so ties fall one way
        hits = labels[nearest[:, :k]] == labels[:, None]  # [clips, k]
        return float(hits.any(1).float().mean())

    return {
        "r1_chance": float((labels[:, None] == labels).float().mean()),
        "a2v_r1": recall(similarity, 1),
        "a2v_r5": recall(similarity, 5),
        "v2a_r1": recall(similarity.T, 1),
        "v2a_r5": recall(similarity.T, 5),
    }


def top1(name: str, hits: Tensor, groups: int) -> dict[str, float]:
    """The share of `hits`, and its interval. The clips of a group are right or wrong together, so
    they are no more evidence than one."""
    share = int(hits.sum()) / len(hits)
    groups = min(groups, len(hits))  # some may have been unreadable
    return intervals.of_share(name, share * groups, groups) | {name: share}


def linear_probes(
    fit: dict[str, Tensor], scored: dict[str, Tensor], groups: int
) -> dict[str, float]:
    """The accuracy of logistic regression on each modality's standardised features, and that of
    always giving the commonest class of `fit`. `fit` and `scored` come from `encode`."""
    from sklearn.linear_model import LogisticRegression

    labels = scored["label"]
    metrics: dict[str, float] = {}
    for modality in MODALITIES:
        mean, deviation = fit[modality].mean(0), fit[modality].std(0) + 1e-6
        classifier = LogisticRegression(max_iter=1000)
        classifier.fit((fit[modality] - mean) / deviation, fit["label"])
        given = classifier.predict((scored[modality] - mean) / deviation)
        metrics |= top1(f"{modality}_probe", torch.from_numpy(given) == labels, groups)
    guess = fit["label"].bincount().argmax()
    return metrics | {"probe_chance": int((labels == guess).sum()) / len(labels)}


def probe_students(model: Any, val: PlainClips, known: PlainClips | None) -> dict[str, float]:
    """The scores that need only the students' backbones. The probes are fitted on `known`."""
    if known is None:
        raise UserError("published backbones are scored by probes, so --data_dir needs classes")
    fit = encode(model, known, with_logits=False)
    scored = encode(model, val, with_logits=False)
    return linear_probes(fit, scored, val.groups) | {"clips": len(scored["label"])}
