"""What one micro-batch would ask of a GPU, counted on a CPU: kernel launches, and host waits.

A launch is an operation that is neither a view nor an allocation, or a kernel that the compiler
made. Kernels that only CUDA has are replaced by stand-ins with as many launches, so the losses
here mean nothing. The model is narrow, but has SmolLM2-135M's depth and vocabulary.
"""

import argparse
import itertools
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._inductor import config as inductor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import common, random_models
from rlhf.fast.gpu_packing import DevicePacking
from rlhf.logprobs import Tiling

aten = torch.ops.aten
SCRIPTS = ("sft", "orpo", "reward", "ilql", "ppo")
FREE = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "_reinterpret_tensor"}
NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Operations(TorchDispatchMode):
    """Counts launches, and the operations whose result or shape the host would wait for."""

    def __init__(self) -> None:
        super().__init__()
        self.launches, self.waits = 0, 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or compiled code would run eagerly here

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "rlhf":  # count what our own operations do inside
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args)
        self.launches += not (op.is_view or op.overloadpacket.__name__ in FREE)
        if op.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
            self.waits += any(x is not None and x.dtype == torch.bool for x in args[1])
        else:
            self.waits += bool(NEEDS_VALUES & set(op.tags))
        return op(*args, **kwargs or {})

    def see_call(self, frame: Any, event: str, function: Any) -> None:
        """For `sys.setprofile`: the compiler's kernels are C functions, and pass no dispatcher."""
        self.launches += event == "c_call" and function.__name__ == "kernel"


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


def stand_ins(flash: bool, compiled: bool) -> dict[str, Any]:
    tiling = Tiling(4096, 16384, lambda *a: a[-1].zero_(), lambda tile, *_: tile.zero_(), 2**32)
    found: dict[str, Any] = {
        "rlhf.logprobs.choose_tiling": lambda _: tiling,
        "rlhf.logprobs.rows_with_gradient": lambda _: slice(None),
        # On a CPU the compiler would join neighbouring kernels into one function.
        "torch._inductor.codegen.cpp.CppScheduling.ready_to_flush": lambda _: True,
        "torch.nn.attention.varlen.varlen_attn": lambda *a, **_: OneKernel.apply(*a[:3]),
    }
    if flash:
        found["rlhf.fast.gpu_packing.DevicePacking.padded"] = DevicePacking.flash
    if not compiled:
        found["torch.nn.functional.rms_norm"] = lambda x, _, weight, eps: OneKernel.apply(x, weight)
    return found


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


def count(script: str, work: Path, flash: bool = True, **flags: Any) -> tuple[int, int]:
    """The launches and waits of the second step's micro-batch. The first step compiles."""
    operations, copies, turns = Operations(), Copies(), itertools.count()
    compiled = flags.get("compile", False)

    @contextmanager
    def as_on_a_gpu() -> Iterator[None]:
        with ExitStack() as stack:
            for name, stand_in in stand_ins(flash, compiled).items():
                stack.enter_context(patch(name, stand_in))
            if next(turns) == 1:
                stack.enter_context(operations)
                if compiled:
                    sys.setprofile(operations.see_call)
                    stack.callback(sys.setprofile, None)
                else:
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
        inductor.patch(force_pointwise_cat=True),  # as it does on CUDA
        patch("rlhf.fast.probes.packing_for", DevicePacking),
        patch("rlhf.fast.compiled_packing.packing_for", DevicePacking),
    ):
        common.train_here(script, work / "run", **flags)
    return operations.launches, operations.waits + copies.waits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scripts", nargs="+", default=SCRIPTS, choices=SCRIPTS)
    args = parser.parse_args()
    common.table(["script", "launches", "without flash attention", "with --compile", "waits"], [])
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        flags: dict[str, Any] = {"model_name": random_models.save_shape(work / "model", "narrow")}
        flags["train_file"] = random_models.save_pairs(work / "pairs.jsonl", 64, 16)
        for script in args.scripts:
            ways: list[dict[str, Any]] = [{}, {"flash": False}, {"compile": True}]
            launches, waits = zip(
                *(count(script, work, **flags, **way) for way in ways), strict=True
            )
            common.row([script, *launches, max(waits)])


if __name__ == "__main__":
    main()
