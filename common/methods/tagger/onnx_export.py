"""Writing an ONNX file, only if it computes what the PyTorch model does."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common.data.files import write_atomically
from common.errors import RunError, require


def export_onnx(model: nn.Module, example: Tensor, path: Path, metadata: dict[str, Any]) -> float:
    """Export `input` -> `output` with a free batch size. Return the largest difference from
    PyTorch on `example`, which needs three rows: two are traced, and all three are checked.
    Each value of `metadata` is stored as JSON."""
    for package in ("onnx", "onnxscript", "onnxruntime"):
        runtime = require(package, "ONNX export (the packages onnx, onnxscript and onnxruntime)")
    model = model.cpu().eval()
    with contextlib.redirect_stdout(sys.stderr):
        program = torch.onnx.export(
            model,
            (example[:2],),
            input_names=["input"],
            output_names=["output"],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    proto = program.model_proto
    for key, value in metadata.items():
        proto.metadata_props.add(key=key, value=json.dumps(value))
    data = proto.SerializeToString()
    session = runtime.InferenceSession(data, providers=["CPUExecutionProvider"])
    with torch.no_grad():
        expected = model(example)
    actual = torch.from_numpy(session.run(None, {"input": example.numpy()})[0])
    difference = float((actual - expected).abs().max())
    if not difference <= 1e-3 * max(1.0, float(expected.abs().max())):
        raise RunError(f"the ONNX model differs from PyTorch's by {difference:.2g}; not written")
    with write_atomically(path) as temporary:
        temporary.write_bytes(data)
    return difference
