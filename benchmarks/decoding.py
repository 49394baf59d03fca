"""Sampled tokens a second, beside transformers' `generate` with its weights in the compute type."""

from functools import partial

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import common
from rlhf.flags.groups import ModelFlags
from rlhf.generate import Sampling, generate
from rlhf.memory import keep_freed_memory
from rlhf.pretrained import load_policy

PROMPT, NEW = 16, 32


def main() -> None:
    keep_freed_memory()  # for both
    rows = []
    for name in (common.DISTILGPT2, common.SMOL):
        tokenizer = AutoTokenizer.from_pretrained(name)
        policy = load_policy(ModelFlags(model_name_or_path=name), tokenizer)
        stock = AutoModelForCausalLM.from_pretrained(name, dtype=policy.dtype).to(policy.device)
        stock.generation_config.eos_token_id = None  # neither side stops early
        for size in (1, 32):
            ids = torch.randint(1000, 9000, (size, PROMPT), device=policy.device)
            seeds, mask = [[i] for i in range(size)], torch.ones_like(ids)
            ours = partial(generate, policy, tokenizer, ids.tolist(), seeds, Sampling(NEW, []))
            theirs = partial(
                stock.generate,
                ids,
                attention_mask=mask,
                max_new_tokens=NEW,
                do_sample=True,
                top_k=0,
            )
            a, b = common.race({"ours": ours, "generate": theirs}, repeats=5).values()
            rows.append([name, size, round(size * NEW / a), round(size * NEW / b), f"{b / a:.2f}×"])
    common.table(["model", "batch", "ours", "generate", "faster"], rows)


if __name__ == "__main__":
    main()
