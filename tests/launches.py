"""What one micro-batch would ask of a GPU, counted on a CPU: kernel launches, and host waits.

A launch is an operation that is neither a view nor an allocation. Kernels that only CUDA has are
replaced by stand-ins, so the losses here mean nothing.
"""

import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import common, random_models
from rlhf.fast.gpu_packing import DevicePacking
from rlhf.logprobs import Tiling

aten = torch.ops.aten
FREE = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "_reinterpret_tensor"}
NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Operations(TorchDispatchMode):
    """Counts launches, and the operations whose result or shape the host would wait for."""

    def __init__(self) -> None:
        super().__init__()
        self.launches, self.waits = 0, 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.launches += not (op.is_view or op.overloadpacket.__name__ in FREE)
        if op.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
            self.waits += any(x is not None and x.dtype == torch.bool for x in args[1])
        else:
            self.waits += bool(NEEDS_VALUES & set(op.tags))
        return op(*args, **kwargs or {})


class Copies(TorchFunctionMode):
    """Counts the calls that would copy between host and device, and block until that is done."""

    def __init__(self) -> None:
        self.waits = 0

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # transformers often moves a tensor to where it already is, so only our own moves count.
        ours = "site-packages" not in sys._getframe(1).f_code.co_filename
        moves = any(isinstance(x, torch.device) for x in (*args, *kwargs.values()))
        self.waits += call in (Tensor.tolist, Tensor.cpu)
        self.waits += call in (Tensor.to, torch.tensor) and moves and ours
        return call(*args, **kwargs)


class OneKernel(torch.autograd.Function):
    """One launch forward and one for each gradient, as in flash attention and CUDA's RMSNorm."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        return inputs[0].clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.zeros_like(x) for x in ctx.saved_tensors)


def stand_ins() -> dict[str, Any]:
    tiling = Tiling(4096, 16384, lambda *a: a[-1].zero_(), lambda tile, *_: tile.zero_(), 2**32)
    return {
        "rlhf.logprobs.choose_tiling": lambda _: tiling,
        "rlhf.logprobs.rows_with_gradient": lambda _: slice(None),
        "torch.nn.attention.varlen.varlen_attn": lambda *a, **_: OneKernel.apply(*a[:3]),
        "rlhf.fast.gpu_packing.DevicePacking.padded": lambda *a: DevicePacking.flash(*a, 0),
        "torch.nn.functional.rms_norm": lambda x, _, weight, eps: OneKernel.apply(x, weight),
    }


def around_micro_batches(script: str, context: Callable[[], AbstractContextManager]) -> Any:
    """A patch by which each turn of the script's loop over micro-batches runs in `context()`."""

    class Watched(list):
        def __iter__(self) -> Iterator[Any]:
            for batch in super().__iter__():
                with context():
                    yield batch

    module = import_module(f"train_{script}")
    real = module.micro_batches
    return patch.object(module, "micro_batches", lambda *args: Watched(real(*args)))


def count(script: str, work: Path, **flags: Any) -> tuple[int, int]:
    """The launches and waits of the second step's micro-batch."""
    operations, copies, turns = Operations(), Copies(), itertools.count()

    @contextmanager
    def as_on_a_gpu() -> Iterator[None]:
        with ExitStack() as stack:
            for name, stand_in in stand_ins().items():
                stack.enter_context(patch(name, stand_in))
            if next(turns) == 1:
                stack.enter_context(operations)
                stack.enter_context(copies)
            yield

    flags |= common.FULL_WORK.get(script, {})
    flags |= {"max_steps": 2, "batch_size": 32, "torch_dtype": "bfloat16", "device": "cpu"}
    flags |= {"validation_split_percentage": 0, "gradient_checkpointing": False}
    flags |= {"micro_batch_tokens": 16384, "cache_dir": work, "overwrite_output_dir": True}
    if script != "reward":
        flags |= {"num_eval_prompts": 0, "reward_fn": f"{random_models.__file__}:reward"}
    if script == "ppo":
        flags |= {"max_new_tokens": 4, "mini_batch_size": 32, "ppo_epochs": 1}
        flags["ratio_threshold"] = 1e9  # the stand-ins change every log-prob
    with (
        around_micro_batches(script, as_on_a_gpu),
        patch("rlhf.fast.probes.packing_for", DevicePacking),
    ):
        common.train_here(script, work / "run", **flags)
    return operations.launches, operations.waits + copies.waits
