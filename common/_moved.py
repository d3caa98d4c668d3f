"""Released import paths, and where each lives now. Nothing is imported until it is asked for."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# An old path gives the very module that took its place. "module:name" is a name that left it.
MOVED = {
    "common.data.av_clips": "common.methods.xkd.data",
    "common.data.buckets": "common.methods.tagger.buckets",
    "common.data.caption_files": "common.methods.mmvid.caption_files",
    "common.data.captioned": "common.methods.mmvid.data",
    "common.data.clip_augment": "common.methods.xkd.augment",
    "common.data.controls": "common.methods.mmvid.controls",
    "common.data.demo_captions": "common.methods.mmvid.demo",
    "common.data.feature_cache": "common.methods.neural.feature_cache",
    "common.data.footage": "common.methods.mmvid.footage",
    "common.data.label_files": "common.data.tags.label_files",
    "common.data.labels": "common.methods.tagger.labels",
    "common.data.photo_sets": "common.methods.patch_contrast.data",
    "common.data.response_layouts": "common.methods.neural.layouts",
    "common.data.responses": "common.methods.neural.data",
    "common.data.stimuli": "common.methods.neural.stimuli",
    "common.data.tagged": "common.methods.tagger.data",
    "common.data.text": "common.methods.mmvid.text",
    "common.data.token_cache": "common.methods.mmvid.token_cache",
    "common.data.views": "common.augment",
    "common.data.xkd_config": "common.methods.xkd.published",
    "common.methods.tagger.label_files": "common.data.tags.label_files",
    "common.methods.tagger.label_tables": "common.data.tags.label_tables",
    "common.methods.tagger.plausibility": "common.data.tags.plausibility",
    "common.methods.tagger.tag_cells": "common.data.tags.tag_cells",
    "common.methods.tagger.tag_scores": "common.data.tags.tag_scores",
    "common.methods.tagger.tag_values": "common.data.tags.tag_values",
    "common.metrics": "common.methods.tagger.metrics",
    "common.mmvid_optim": "common.methods.mmvid.optim",
    "common.nets.backbones": "common.backbones",
    "common.nets.ml_danbooru": "common.methods.tagger.published",
    "common.nets.mmvid_parts": "common.methods.mmvid.frozen",
    "common.nets.mmvid_published": "common.methods.mmvid.published",
    "common.nets.onnx_export": "common.methods.tagger.onnx_export",
    "common.nets.token_sampling": "common.methods.mmvid.sampling",
    "common.nets.tower": "common.methods.neural.model",
    "common.nets.transformer": "common.methods.mmvid.model",
    "common.nets.vit": "common.methods.patch_contrast.model",
    "common.nets.vqgan": "common.methods.mmvid.vqgan",
    "common.nets.vqgan_training": "common.methods.mmvid.vqgan_training",
    "common.nets.xkd_backbone": "common.methods.xkd.model",
    "common.pictures": "common.report",
    "common.probes": "common.methods.patch_contrast.probes",
    "common.ridge": "common.methods.neural.ridge",
    "common.voxel_report": "common.methods.neural.report",
    "common.augment:shift": "common.methods.neural.augment",
    "common.augment:smooth_resize": "common.methods.neural.augment",
    "common.data.arrays:read_array": "common.methods.neural.formats",
    "common.data.arrays:read_matrix": "common.methods.neural.matrices",
    "common.data.audio:crop_spectrograms": "common.methods.xkd.augment",
    "common.data.audio:draw_spectrogram_box": "common.methods.xkd.augment",
    "common.data.label_files:write_sidecars": "common.methods.tagger.sidecars",
    "common.data.video:read_clip": "common.methods.xkd.sound",
    "common.data.video:read_sound": "common.methods.xkd.sound",
    "common.data.views:colour_jitter": "common.methods.patch_contrast.augment",
    "common.nets.backbones:Backbone": "common.methods.tagger.model",
    "common.nets.backbones:FReLU": "common.methods.tagger.model",
    "common.nets.backbones:is_tresnet": "common.methods.tagger.model",
    "common.pictures:contact_sheet": "common.methods.neural.report",
    "common.pictures:draw_pairs": "common.methods.patch_contrast.report",
    "common.pictures:pca_colours": "common.methods.patch_contrast.report",
    "common.pictures:tinted": "common.methods.mmvid.report",
    "common.probes:linear_probe": "common.methods.xkd.probes",
}
_EMPTIED_PACKAGE = "common.nets"


class MovedModules:
    """The import hook for the modules in `MOVED`."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name == _EMPTIED_PACKAGE:
            return ModuleSpec(name, None, is_package=True)
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes a blank module, which `exec_module` then replaces."""

    def exec_module(self, blank: ModuleType) -> None:
        sys.modules[blank.__name__] = importlib.import_module(MOVED[blank.__name__])
        keep_moved_names(blank.__name__)


def keep_moved_names(path: str) -> None:
    """Let the module at `path` still offer the names that have left it, under any of its paths."""
    module = sys.modules[path]
    paths = {module.__name__, *(old for old, new in MOVED.items() if new == module.__name__)}
    homes = {}
    for key, home in MOVED.items():
        old_path, _, name = key.partition(":")
        if name and old_path in paths:
            homes[name] = home

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(homes[name]), name)

    if homes:
        vars(module)["__getattr__"] = find
        # `from common.pictures import *` gives these names too.
        vars(module)["__all__"] = [name for name in [*vars(module), *homes] if name[0] != "_"]
