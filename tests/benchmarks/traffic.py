"""python traffic.py SCRIPT [flags]: the GB that a step moves, in the checkout on $PYTHONPATH.

The script's loop runs once on fake tensors, in bf16, from the batch to the gradients. This adds up
what each operation reads and writes, but for matrix products, convolutions and attention, whose
time goes to arithmetic. It also runs on the release, so it stands alone.
"""

import contextlib
import importlib
import sys

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from common.methods.mmvid.vqgan import VQGAN
from common.run import Run

FREE = ("mm", "convolution", "scaled_dot_product", "empty", "_unsafe_view")
ENCODE = VQGAN.encode


class Counter(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        is_free = operator.is_view or any(word in operator.name() for word in FREE)
        if operator.namespace == "aten" and not is_free:
            tensors = [x for x in tree_leaves([arguments, result]) if isinstance(x, Tensor)]
            self.bytes += sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors)
        return result


def one_step(run, loader, batches=Run.batches):
    run.step, VQGAN.encode = 0, ENCODE
    real = batches(run, loader)
    batch = next(real)
    run.eval_due = False
    modules = nn.ModuleList(part for part in run._state.values() if isinstance(part, nn.Module))
    with FakeTensorMode(allow_non_fake_inputs=True) as fake:
        for module in modules.modules():
            for own in (module._parameters, module._buffers):
                own.update({name: fake.from_tensor(x) for name, x in own.items() if x is not None})
        with Counter() as counter:
            yield batch
    print(counter.bytes / 1e9, file=sys.__stdout__)
    sys.exit(0)


def blank_tokens(vqgan, pixels):
    """Until the step, since a CPU takes minutes to fill the cache with real ones."""
    return torch.zeros(*pixels.shape[:-3], (pixels.shape[-1] // vqgan.stride) ** 2).long()


def enter_past_the_first_evaluation(run):
    run.step = 1
    return run


if __name__ == "__main__":
    Run.batches, Run.__enter__ = one_step, enter_past_the_first_evaluation
    Run.backward = lambda run, loss: loss.backward()
    VQGAN.encode = blank_tokens
    Run.log = lambda run, **values: None
    sys.argv = [*sys.argv[1:], "--precision", "bf16"]
    with contextlib.redirect_stdout(sys.stderr):
        importlib.import_module(sys.argv[0]).main()
