"""Where a language model lies: in the folder that its flag names, and in a run's own copy."""

import os
from argparse import Namespace
from pathlib import Path

from common import flags
from common.data.tables import read_yaml

LANGUAGE_MODEL_FILE = "language_model-{}.pt"  # in a run folder, with the model's fingerprint


def name_or_folder(text: str) -> str:
    """The type of --fixed_language_model. A folder becomes absolute, and a model's name stays."""
    is_path = os.path.isdir(text) or text.startswith((".", "~"))
    return flags.path(text) if is_path else text


def recall_language_model(args: Namespace) -> None:
    """A relative path that leads nowhere now looks like a model's name. If the run that is being
    continued has stored a model from such a path, take the path as it was then."""
    name = args.fixed_language_model
    run = args.resume if args.resume and os.path.isdir(args.resume) else args.out_dir
    if name and run and any(Path(run).glob(LANGUAGE_MODEL_FILE.format("*"))):
        stored = read_yaml(Path(run, "config.yaml")).get("fixed_language_model") or ""
        if not os.path.isabs(name) and stored.endswith(os.sep + os.path.normpath(name)):
            args.fixed_language_model = stored
