"""The fused operation alone, forward and backward, beside plain and compiled PyTorch.

Also beside torch's linear_cross_entropy, TRL's chunked log-probs, Liger-Kernel and Cut
Cross-Entropy, where they are installed. Each token has a weight of its own, as in PPO, and the head
is an fp32 weight that trains. Memory is the peak beyond the inputs, and includes their gradients.
"""

import argparse
import importlib.util
import itertools
import json
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import common
from rlhf.fast.process import keep_freed_memory
from rlhf.logprobs import fused_logprobs

CUDA = torch.cuda.is_available()
GRADIENTS = ("d_hidden", "d_weight")  # each as the mean norm of its rows
Contender = Callable[[Tensor, Tensor, Tensor], Tensor]  # (hidden, weight, targets) → −log p, [N]


def ours(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return -fused_logprobs(hidden, weight, None, targets).logp


def plain(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), targets, reduction="none")


def torch_chunked(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """In chunks of 512 tokens: on a CPU, its default of a few takes ten times as long."""
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=512, chunking_method=None)
    head = weight.to(hidden.dtype)
    return F.linear_cross_entropy(hidden, head, targets, reduction="none", options=options)


def trl(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    from trl.kernels import ChunkedLogProbFunction

    return -ChunkedLogProbFunction.apply(hidden, weight, None, targets, 1.0, 32768, None, 1.0, ())[
        0
    ]


def liger_kernel(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """It takes its gradient during forward, so it gets the plain mean that this needs."""
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return LigerFusedLinearCrossEntropyLoss()(weight, hidden, targets)


def cut_cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """Unfiltered: by default it drops small probabilities, which here are all of them."""
    from cut_cross_entropy import linear_cross_entropy

    head = weight.to(hidden.dtype)
    return linear_cross_entropy(hidden, head, targets, reduction="none", filter_eps=None)


def contenders() -> dict[str, Contender]:
    found: dict[str, Contender] = {"ours": ours, "plain": plain, "compiled": plain}
    if hasattr(F, "linear_cross_entropy"):
        found["linear_cross_entropy"] = torch_chunked
    peers = [trl] if importlib.util.find_spec("datasets") else []  # its backward imports that
    peers += [liger_kernel, cut_cross_entropy] if CUDA else []
    return found | {f.__name__: f for f in peers if importlib.util.find_spec(f.__name__)}


def make_inputs(tokens: int, vocabulary: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
    torch.manual_seed(0)
    hidden = torch.randn(tokens, width, device=common.DEVICE).to(getattr(torch, common.DTYPE))
    weight = torch.randn(vocabulary, width, device=common.DEVICE).mul_(0.02)
    targets = torch.randint(vocabulary, (tokens,), device=common.DEVICE)
    return hidden.requires_grad_(), weight.requires_grad_(), targets


def make_step(name: str, hidden: Tensor, weight: Tensor, targets: Tensor) -> Callable[[], Any]:
    """Forward and backward, which returns the loss and its gradients."""
    function, dtype = contenders()[name], hidden.dtype
    function = torch.compile(function, dynamic=False) if name == "compiled" else function
    token_weights = torch.linspace(0.9, 1.1, len(hidden), device=hidden.device)

    def step() -> tuple[Tensor, ...]:
        with torch.autocast(hidden.device.type, dtype, enabled=dtype != torch.float32):
            loss = (function(hidden, weight, targets) * token_weights).mean()
        return loss, *torch.autograd.grad(loss, (hidden, weight))

    return step


def measure(name: str, *shape: int) -> dict[str, float]:
    """The peak memory and the results of one step."""
    step = make_step(name, *make_inputs(*shape))
    peak = common.PeakMemory()
    loss, *grads = step()
    result = {"gb": peak.bytes() / 1e9, "loss": loss.item()}
    norms = (x.float().norm(dim=1).mean().item() for x in grads)
    return result | dict(zip(GRADIENTS, norms, strict=True))


def compare(names: list[str], *case: int) -> dict[str, dict[str, float]]:
    """Each contender's `measure`, checked against plain PyTorch's, and its seconds.

    `case` is the tokens, the vocabulary, the width, and how many turns each contender is timed for.
    """
    results, (*shape, repeats) = {}, case
    torch.compiler.reset()
    for name in dict.fromkeys([*names, "plain"]):
        if CUDA:
            results[name] = measure(name, *shape)
        else:  # a CPU's peak can be read only once in a process
            command = [sys.executable, "-m", "benchmarks.fused", "--case", name, *shape]
            results[name] = json.loads(common.execute(command)[0].splitlines()[-1])
    inputs = make_inputs(*shape)
    steps = {name: make_step(name, *inputs) for name in results}
    for name, seconds in common.race(steps, repeats).items():
        results[name]["seconds"] = seconds
    want = results["plain"]
    for name, got in results.items():
        close = abs(got["loss"] - want["loss"]) < 0.01
        if not (close and all(abs(got[k] / want[k] - 1) < 0.05 for k in GRADIENTS)):
            sys.exit(f"{name} differs from plain PyTorch: {got} against {want}")
    return results


def cell(result: dict[str, float]) -> str:
    ms = 1000 * result["seconds"]
    return f"{ms:.{int(ms < 100)}f} ({result['gb']:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tokens, widths = ([4096, 16384], [768, 4096]) if CUDA else ([512, 2048], [768])
    parser.add_argument("--tokens", type=int, nargs="+", default=tokens)
    parser.add_argument("--width", type=int, nargs="+", default=widths)
    parser.add_argument("--names", nargs="+", default=list(contenders()))
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--tuned", action="store_true", help="time all with our glibc settings")
    parser.add_argument("--case", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.case:
        print(json.dumps(measure(args.case[0], *map(int, args.case[1:]))))
        return
    if args.tuned:
        keep_freed_memory()
    print(f"{common.DTYPE}: milliseconds (peak GB)")
    common.table(["width", "vocabulary", "tokens", *args.names], [])
    for width, vocabulary, n in itertools.product(args.width, [50_000, 128_000], args.tokens):
        results = compare(args.names, n, vocabulary, width, args.repeats)
        common.row([width, vocabulary, n, *(cell(results[name]) for name in args.names)])


if __name__ == "__main__":
    main()
