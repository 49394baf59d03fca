"""bf16 beside fp32 on real models: log-probs, the head's gradient, and a few steps of PPO."""

import statistics
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoTokenizer

from benchmarks import common, jobs
from rlhf import logprobs
from rlhf.batch import Example, Sequence
from rlhf.flags.groups import TuningFlags
from rlhf.generate import Sampling, generate
from rlhf.logprobs import Tiling, fused_logprobs
from rlhf.model import Policy, Reference
from rlhf.pretrained import load_policy

MODELS = ("openai-community/gpt2", common.DISTILGPT2, common.SMOL, "EleutherAI/pythia-70m-deduped")
PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
TEXTS, PROMPT, ANSWER = 8, 8, 32


class FastEmulation(TorchDispatchMode):
    """bf16 products as the hardware makes them, summed in fp32 and rounded, but at fp32's speed."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.overloadpacket.__name__ in PRODUCTS and args[0].dtype == torch.bfloat16:
            return op(*(x.float() for x in args), **kwargs or {}).bfloat16()
        return op(*args, **kwargs or {})


def load(name: str, dtype: str, lora: bool = False) -> Policy:
    args = TuningFlags(model_name_or_path=name, torch_dtype=dtype, use_peft=lora)
    return load_policy(args, AutoTokenizer.from_pretrained(name))


def openings(name: str, texts: list[str]) -> list[list[int]]:
    encoded = AutoTokenizer.from_pretrained(name)(texts[: 4 * TEXTS], verbose=False)["input_ids"]
    return [ids[: PROMPT + ANSWER] for ids in encoded if len(ids) >= PROMPT + ANSWER][:TEXTS]


def sampler_logp(policy: Policy, name: str, texts: list[list[int]]) -> Tensor:
    """What the sampler's distribution gives each answer token, as it is steered along the text."""
    answers = torch.tensor([ids[PROMPT:] for ids in texts], device=policy.device)
    seen: list[Tensor] = []

    def steer(logits: Tensor, hidden: Tensor) -> Tensor:
        tokens = answers[:, len(seen), None]
        seen.append(logits.log_softmax(1).gather(1, tokens))
        return torch.zeros_like(logits).scatter(1, tokens, 1.0)

    prompts, greedy = [ids[:PROMPT] for ids in texts], Sampling(ANSWER, [], temperature=0)
    generate(policy, AutoTokenizer.from_pretrained(name), prompts, [[0]] * TEXTS, greedy, steer)
    return torch.cat(seen, 1).flatten()


@torch.no_grad()
def logprob_errors(name: str, texts: list[list[int]]) -> list[str]:
    examples = [Example([Sequence.join(ids[:PROMPT], ids[PROMPT:])]) for ids in texts]
    exact, full, lora = load(name, "float32"), load(name, "bfloat16"), load(name, "bfloat16", True)
    batch = exact.collate(examples)
    found = [full(batch).logp, Reference(full)(batch).logp, sampler_logp(full, name, texts)]
    found += [lora(batch).logp, sampler_logp(lora, name, texts)]
    want = exact(batch).logp
    return [f"{(logp - want).square().mean().sqrt():.3f}" for logp in found]


def rounding_errors(name: str, texts: list[list[int]]) -> list[str]:
    """What rounding each tile's product to bf16, as a CPU must, does to the head's gradients.

    A bias would move their slope on the unrounded gradients away from 1.
    """
    policy = load(name, "float32")
    batch = policy.collate([Example([Sequence.join(ids[:1], ids[1:])]) for ids in texts])
    hidden, weight, bias = policy.projection(policy.hidden(batch).detach().requires_grad_())
    with torch.autocast(policy.device.type, torch.bfloat16):
        loss = fused_logprobs(hidden, weight, bias, batch.targets, tiling=Tiling(32)).logp.mean()
    rounded, add, cells = (
        torch.autograd.grad(loss, (hidden, weight), retain_graph=True),
        logprobs.add_product,
        [],
    )
    with patch.object(
        logprobs, "add_product", lambda x, a, b, **k: add(x, a.float(), b.float(), **k)
    ):
        unrounded = torch.autograd.grad(loss, (hidden, weight))
    for got, want in zip(rounded, unrounded, strict=True):
        got, want = got.double().flatten(), want.double().flatten()
        cells += [f"{got @ want / (want @ want):.5f}", f"{(got - want).norm() / want.norm():.2%}"]
    return cells


def ppo_rows(imdb: str, work: Path, steps: int) -> list[list[Any]]:
    flags = jobs.SENTIMENT | {"train_file": jobs.sentiment_prompts(imdb, work), "max_steps": steps}
    names = ("ppo/policy/ratio", "ppo/policy/clipfrac", "ppo/policy/approxkl", "objective/kl")
    rows = []
    for dtype in ("float32", "bfloat16"):
        flags |= {"torch_dtype": dtype, "overwrite_output_dir": True, "save_steps": 0}
        log = common.train_here("ppo", work / f"ppo-{dtype}", **flags)
        means = [statistics.fmean(row[name] for row in log) for name in (*names, "env/reward_mean")]
        rows.append([dtype, *(f"{mean:.3f}" for mean in means)])
    return rows


def main() -> None:
    parser = common.options(__doc__, "imdb")
    parser.add_argument("--ppo_steps", type=int, default=4)
    args = parser.parse_args()
    reviews = [row["text"] for row in common.read_rows(args.imdb)]
    texts = {name: openings(name, reviews) for name in MODELS}
    common.table(["rms error", "training", "reference", "sampler", "LoRA", "its sampler"], [])
    for name in MODELS:
        common.row([name, *logprob_errors(name, texts[name])])
    common.table(["gradient", "hidden: slope", "error", "weight: slope", "error"], [])
    for name in MODELS[1:3]:
        common.row([name, *rounding_errors(name, texts[name])])
    if args.ppo_steps:
        header = ["PPO's means", "ratio", "clipped", "approx. KL", "KL from the start", "reward"]
        common.table(header, ppo_rows(args.imdb, args.work, args.ppo_steps))


if __name__ == "__main__":
    with nullcontext() if common.DTYPE == "bfloat16" else FastEmulation():
        main()
