"""The fused operation alone, forward and backward, beside plain and compiled PyTorch.

On CUDA also beside Liger-Kernel and Cut Cross-Entropy, where they are installed. Each case has a
process of its own. Memory is the peak beyond the inputs, and includes their gradients.
"""

import argparse
import importlib.util
import itertools
import json
import resource
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import common
from rlhf.logprobs import fused_logprobs

CUDA = torch.cuda.is_available()
DTYPE = getattr(torch, "bfloat16" if CUDA else common.DTYPE)
OURS = {"ours": fused_logprobs}
GRADIENTS = ("d_hidden", "d_weight")  # each as the mean norm of its rows


def plain(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), targets)


def contender(name: str) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    if name == "liger_kernel":
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        liger = LigerFusedLinearCrossEntropyLoss()
        return lambda hidden, weight, targets: liger(weight, hidden, targets)
    if name == "cut_cross_entropy":
        from cut_cross_entropy import linear_cross_entropy

        return lambda hidden, weight, targets: linear_cross_entropy(
            hidden, weight.bfloat16(), targets
        )
    if name in OURS:
        return lambda hidden, weight, targets: (
            -OURS[name](hidden, weight, None, targets).logp.mean()
        )
    return torch.compile(plain) if name == "compiled" else plain


def peak_bytes() -> int:
    if CUDA:
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * common.RSS_UNIT


def measure(name: str, tokens: int, vocabulary: int, width: int) -> dict[str, float]:
    device, function = "cuda" if CUDA else "cpu", contender(name)
    torch.manual_seed(0)
    hidden = torch.randn(tokens, width, device=device).to(DTYPE).requires_grad_()
    weight = torch.randn(vocabulary, width, device=device).mul_(0.02).requires_grad_()
    targets, before, losses = torch.randint(vocabulary, (tokens,), device=device), peak_bytes(), []

    def step() -> None:
        hidden.grad = weight.grad = None
        with torch.autocast(device, torch.bfloat16, enabled=torch.bfloat16 == DTYPE):
            loss = function(hidden, weight, targets)
        loss.backward()
        losses.append(loss.detach())

    seconds = common.race({name: step}, repeats=10)[name]
    result = {"seconds": seconds, "gb": (peak_bytes() - before) / 1e9, "loss": losses[0].item()}
    for key, x in zip(GRADIENTS, (hidden, weight), strict=True):
        result[key] = torch.as_tensor(x.grad).float().norm(dim=1).mean().item()
    return result


def compare(
    names: list[str], tokens: list[int], vocabularies: list[int], width: int, tuned: bool
) -> list[list]:
    """Rows of vocabulary, tokens, name, and that case's seconds, GB and loss."""
    names = list(dict.fromkeys([*names, "plain"]))  # against which the others are checked
    if CUDA:
        names += [n for n in ("liger_kernel", "cut_cross_entropy") if importlib.util.find_spec(n)]
    rows = []
    for vocabulary, n in itertools.product(vocabularies, tokens):
        results = {}
        for name in names:
            case = ["-m", "benchmarks.fused", "--case", name, n, vocabulary, width]
            output = common.execute([sys.executable, *case], common.TUNED if tuned else None)[0]
            results[name] = json.loads(output.splitlines()[-1])
        for name, got in results.items():
            want = results["plain"]
            close = abs(got["loss"] - want["loss"]) < 0.01
            if not (close and all(abs(got[k] / want[k] - 1) < 0.05 for k in GRADIENTS)):
                sys.exit(f"{name} differs from plain PyTorch: {got} against {want}")
            rows.append([vocabulary, n, name, got["seconds"], got["gb"], got["loss"]])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tokens", type=int, nargs="+", default=[4096, 16384] if CUDA else [512, 2048]
    )
    parser.add_argument("--width", type=int, default=4096 if CUDA else 768)
    parser.add_argument("--names", nargs="+", default=[*OURS, "plain", "compiled"])
    parser.add_argument("--tuned", action="store_true", help="give every case the glibc settings")
    parser.add_argument("--case", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.case:
        print(json.dumps(measure(args.case[0], *map(int, args.case[1:]))))
        return
    rows = compare(args.names, args.tokens, [50_000, 128_000], args.width, args.tuned)
    common.table(
        ["vocabulary", "tokens", "", "ms", "peak GB"],
        [[*r[:3], round(1000 * r[3]), r[4]] for r in rows],
    )


if __name__ == "__main__":
    main()
