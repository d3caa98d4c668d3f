"""--mode search: the files of a folder that are nearest to a sound or a clip."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from common import log
from common.data.files import PathList, list_files, output_file
from common.data.tables import write_csv
from common.errors import refuse_if
from common.loader import Batch, EvalLoader, gather
from common.methods.xkd.data import MODALITIES, Prepare
from common.methods.xkd.media import AnyClips, modalities_in, suffixes_for
from common.methods.xkd.predict import FeatureExtractor, files_a_batch
from common.methods.xkd.published import is_run
from common.precision import evaluating


def search(args: Namespace, make_backbone: Callable, restore: Callable, prepare: Prepare) -> None:
    """Within a modality, by the cosine of the backbone's features. The two modalities share a
    space only after the students' heads, so across them it is the cosine of their logits."""
    output = args.output and output_file(args.output, "nearest.csv")
    first = list_files(args.input, suffixes_for(MODALITIES), "--input")[0]
    asked, found = args.match or [(modalities_in(first) or ["audio"])[0]] * 2

    model: Any  # the backbones by modality, or else the script's `XKD`
    if asked == found:
        model = FeatureExtractor(args, make_backbone, prepare).model
        refuse_if(asked not in model, f"{args.checkpoint} has no {asked} backbone; see --match")
    else:
        is_export = any(Path(args.checkpoint).glob("*.safetensors"))
        has_heads = not is_export and is_run(args.checkpoint)
        refuse_if(not has_heads, f"--match {asked} {found} needs a run: an export has no heads")
        refuse_if(args.weights != "student", f"--match {asked} {found} takes the students' heads")
        model = restore(args)

    def embed_files(source: str, flag: str, modality: str) -> tuple[list[Path], Tensor]:
        def embed(batch: Batch) -> Batch:
            x = prepare(batch[modality].flatten(0, 1), args)  # [files * clips, ...]
            if asked == found:
                vectors = model[modality].features(x)
            else:
                vectors = model.student[modality].head(model.student[modality].backbone.features(x))
            return {"index": batch["index"], "rows": vectors.unflatten(0, (-1, args.clips)).mean(1)}

        paths = PathList(list_files(source, suffixes_for([modality]), flag))
        clips = AnyClips(paths, [modality], args)
        with evaluating(model, args):
            embedded = gather(map(embed, EvalLoader(clips, args, files_a_batch(clips, args))))
        return [paths[index] for index in embedded["index"].tolist()], F.normalize(embedded["rows"])

    queries, query_rows = embed_files(args.input, "--input", asked)
    files, file_rows = embed_files(args.among, "--among", found)
    log.info(f"the {found} of {len(files)} files, by its likeness to the {asked} of --input")

    lines = []
    for query, row in zip(queries, query_rows, strict=True):
        cosines = file_rows @ row
        nearest = cosines.argsort(descending=True, stable=True)[: args.top + 1].tolist()
        if asked == found:  # a file is no answer to itself
            nearest = [index for index in nearest if not files[index].samefile(query)]
        print(f"{query}:")
        for rank, index in enumerate(nearest[: args.top], 1):
            print(f"  {cosines[index]:6.3f}  {files[index]}")
            lines.append([str(query), rank, str(files[index]), round(float(cosines[index]), 6)])
    if output:
        write_csv(output, ["query", "rank", "path", "cosine"], lines)
        log.info(f"wrote {output}")
