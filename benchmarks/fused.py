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

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import common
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


def measure(name: str, tokens: int, vocabulary: int, width: int, repeats: int) -> dict[str, float]:
    device, function = "cuda" if CUDA else "cpu", contenders()[name]
    if name == "compiled":
        torch.compiler.reset()
        function = torch.compile(function, dynamic=False)
    dtype = getattr(torch, common.DTYPE)
    torch.manual_seed(0)
    hidden = torch.randn(tokens, width, device=device).to(dtype).requires_grad_()
    weight = torch.randn(vocabulary, width, device=device).mul_(0.02).requires_grad_()
    targets = torch.randint(vocabulary, (tokens,), device=device)
    token_weights, losses = torch.linspace(0.9, 1.1, tokens, device=device), []

    def step() -> None:
        hidden.grad = weight.grad = None
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            loss = (function(hidden, weight, targets) * token_weights).mean()
        loss.backward()
        losses.append(loss.detach())

    peak = common.PeakMemory()
    seconds = common.race({name: step}, repeats)[name]
    result = {"seconds": seconds, "gb": peak.bytes() / 1e9, "loss": losses[0].item()}
    for key, x in zip(GRADIENTS, (hidden, weight), strict=True):
        result[key] = torch.as_tensor(x.grad).float().norm(dim=1).mean().item()
    return result


def compare(names: list[str], *case: int, tuned: bool = False) -> dict[str, dict[str, float]]:
    """`measure` for each contender, and a check against plain PyTorch's loss and gradients."""
    results = {}
    for name in dict.fromkeys([*names, "plain"]):
        if CUDA:
            results[name] = measure(name, *case)
        else:  # a CPU's peak can be read only once in a process
            command = [sys.executable, "-m", "benchmarks.fused", "--case", name, *case]
            output = common.execute(command, common.TUNED if tuned else None)[0]
            results[name] = json.loads(output.splitlines()[-1])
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
    parser.add_argument("--tuned", action="store_true", help="give every case the glibc settings")
    parser.add_argument("--case", nargs=5, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.case:
        print(json.dumps(measure(args.case[0], *map(int, args.case[1:]))))
        return
    print(f"{common.DTYPE}: milliseconds (peak GB)")
    common.table(["width", "vocabulary", "tokens", *args.names], [])
    for width, vocabulary, n in itertools.product(args.width, [50_000, 128_000], args.tokens):
        results = compare(args.names, n, vocabulary, width, args.repeats, tuned=args.tuned)
        common.row([width, vocabulary, n, *(cell(results[name]) for name in args.names)])


if __name__ == "__main__":
    main()
