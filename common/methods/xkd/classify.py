"""Using a fine-tuned model: evaluation, the classes of new files, and its export."""

import functools
from argparse import Namespace
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from common import checkpoint, distributed, log
from common.data import fingerprints, splits
from common.data.files import PathList, list_files, output_file
from common.data.tables import write_csv
from common.job import Job
from common.loader import Batch, EvalLoader
from common.methods.xkd.finetune import Classifier, Validation
from common.methods.xkd.labels import read_validation
from common.methods.xkd.media import Views, suffixes_for
from common.methods.xkd.predict import checked_paths, describe_backbone, files_a_batch, with_counts
from common.precision import evaluating
from common.predictor import Predictor
from common.resume import stored_args
from common.run import print_metrics

_Maker = Callable[..., Classifier]  # the script's `make_classifier`


class FileClassifier(Predictor):
    """`model` is the `Classifier`, and `classes` has the names of its outputs."""

    model: Classifier

    def __init__(self, args: Namespace, make_classifier: _Maker) -> None:
        super().__init__(_restore(args, make_classifier), args)
        self.classes: list[str] = self.model.about["classes"]

    def predict(
        self,
        paths: Iterable[str | Path],
        top: int | None = None,
        clips: int | None = None,
        batch_size: int | None = None,
    ) -> list[dict[str, float]]:
        """For each file, its `top` classes with their probabilities, the likeliest first."""
        args = with_counts(self.args, top=top, clips=clips, batch_size=batch_size)
        args.test_clips = args.clips if clips else args.test_clips
        views = Views(checked_paths(paths), None, args)
        rows = []
        with self.running():
            for batch in self.batches(views, files_a_batch(views, args)):
                rows += _top_classes(self.model, args.top, batch)
        return [row["classes"] for row in rows]


def _restore(args: Namespace, make_classifier: _Maker) -> Classifier:
    path = checkpoint.find(args.checkpoint)
    saved = checkpoint.load(path)
    model = make_classifier(saved["about"], args)
    checkpoint.load_weights(model, saved["model"], path)
    return model.to(distributed.device())


def _top_classes(model: Classifier, top: int, batch: Batch) -> list[dict[str, Any]]:
    classes = model.about["classes"]
    rows = []
    for scores in model.probabilities(batch["views"]).cpu():
        best = scores.argsort(descending=True, stable=True)[:top].tolist()
        rows.append({"classes": {classes[number]: float(scores[number]) for number in best}})
    return rows


def evaluate(args: Namespace, make_classifier: _Maker) -> None:
    model = _restore(args, make_classifier)
    print_metrics(Validation(read_validation(args, model.about), args).score(model))


def predict(args: Namespace, make_classifier: _Maker) -> None:
    """Print each file's classes. With --output, write them too, and go on after a stop."""
    output = args.output and output_file(args.output, "classes.csv")
    model = _restore(args, make_classifier)
    paths = PathList(list_files(args.input, suffixes_for([args.modality]), "--input"))
    views = Views(paths, None, args)
    loader = EvalLoader(views, args, files_a_batch(views, args))
    compute = functools.partial(_top_classes, model, args.top)

    def show(rows: Iterable[dict[str, Any]]) -> None:
        for row in rows:
            if distributed.is_main():
                classes = ", ".join(f"{name} {p:.3f}" for name, p in row["classes"].items())
                print(f"{paths[row['index']]}: {classes}", flush=True)

    if not output:
        with evaluating(model, args):
            return show(row for rows in loader.map(compute) for row in rows)

    identity = [fingerprints.of_weights(model), fingerprints.of_inputs(paths, args.input)]
    with Job(output, args, identity) as job, evaluating(model, args):
        show(job.run(loader, compute))
        if distributed.is_main():
            lines = (
                [str(paths[row["index"]]), rank, name, f"{probability:.6f}"]
                for row in job.rows()
                for rank, (name, probability) in enumerate(row["classes"].items(), 1)
            )
            write_csv(output, ["path", "rank", "class", "probability"], lines)
            log.info(f"wrote {output}")


def export(args: Namespace, make_classifier: _Maker) -> None:
    output = output_file(args.output, "classifier.safetensors")
    model = _restore(args, make_classifier)
    about = model.about | describe_backbone(args.modality, args)
    fields = {"args": stored_args(args), "about": about, "seen": splits.seen_by(args.checkpoint)}
    checkpoint.save_safetensors(output, model.state_dict(), **fields)
    log.info(f"wrote {output}")
