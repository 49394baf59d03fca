"""The jobs on which we meet TRL: our flags, the same rows for it, and the work done."""

import json
import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModel

from benchmarks import common, random_models
from benchmarks.common import CHAT_MODEL, SMOL, write_rows
from recipes import arithmetic
from rlhf.batch import collate
from rlhf.data import load_data, resolve
from rlhf.flags import parse

SAME_AS_PEER: dict[str, dict[str, Any]] = {"sft": {}, "orpo": {"beta": 0.25}}
SAME_AS_PEER["dpo"] = {"nll_weight": 0}
STORIES = [
    f"Write a story of a thousand words about a {x}." for x in ("fox", "ship", "king", "bee")
]


@dataclass
class Job:
    script: str
    flags: dict[str, Any]
    peer: list[Any]  # its command, which still lacks the output folder
    flops: list[float]  # useful ones, in each step: no padding, recomputation or attention. Or none


def matrix_sizes(model: str) -> tuple[int, int, int]:
    """The weights in the blocks' matrices, the hidden size and the vocabulary."""
    config = AutoConfig.from_pretrained(model)
    with torch.device("meta"):
        net = AutoModel.from_config(config)
    embeddings = {m.weight for m in net.modules() if isinstance(m, torch.nn.Embedding)}
    blocks = sum(p.numel() for p in net.parameters() if p.ndim == 2 and p not in embeddings)
    return blocks, config.hidden_size, config.vocab_size


def grpo_job(name: str, work: Path, steps: int, dtype: str) -> Job:
    """Under LoRA, at so low a learning rate that both sides go on sampling from one policy.

    grpo: word problems, with a reward that differs between any two answers, so no group ties.
    grpo-long: the same for answers of 300 tokens. grpo-tied: word problems with their checker.
    """
    flags: dict[str, Any] = {"model_name_or_path": CHAT_MODEL, "max_steps": steps}
    flags |= {"batch_size": 6, "group_size": 6, "max_new_tokens": 24, "temperature": 0.8}
    flags |= {"learning_rate": 1e-6, "lora_rank": 32, "torch_dtype": dtype, "num_eval_prompts": 0}
    flags |= {"missing_eos_penalty": 0, "validation_split_percentage": 0}
    rows, flags["reward_fn"] = arithmetic.small_train(), f"{random_models.__file__}:reward"
    if name == "grpo-tied":
        flags["reward_fn"] = f"{arithmetic.__file__}:correct"
    if name == "grpo-long":
        rows = [{"prompt": [{"role": "user", "content": text}]} for text in STORIES]
        flags |= {"batch_size": 2, "group_size": 4, "max_new_tokens": 300}
    flags["train_file"] = write_rows(work / f"{name}_rows.jsonl", rows)
    peer = [sys.executable, "-m", "benchmarks.peers.trl_grpo", json.dumps(flags, default=str)]
    return Job("examples.train_grpo", flags, peer, [])


def offline_job(name: str, rows: str, work: Path, steps: int, dtype: str) -> Job:
    """sft, orpo or dpo. TRL gets the very batches that our script will draw."""
    script = f"examples.train_{name}" if name == "dpo" else f"train_{name}"
    flags: dict[str, Any] = {"model_name_or_path": SMOL, "max_steps": steps, "torch_dtype": dtype}
    flags["train_file"] = write_rows(work / f"{name}_rows.jsonl", common.read_rows(rows)[:2000])
    flags |= {"batch_size": 8 if name == "sft" else 4, "validation_split_percentage": 0}
    flags |= {"learning_rate": 2e-5, "lr_scheduler_type": "constant", "max_length": 2048}
    flags |= SAME_AS_PEER[name] | {"num_eval_prompts": 0}

    args = resolve(parse(import_module(script).Args, common.words(**flags)))
    data = load_data(args, "answers" if name == "sft" else "pairs")
    batches = [data.examples(step) for step in range(1, steps + 1)]
    drawn = [{"sequences": [vars(s) for s in e.sequences]} for batch in batches for e in batch]
    drawn_file = write_rows(work / f"{name}_batches.jsonl", drawn)
    shared = [dtype, SMOL, drawn_file, args.batch_size, args.learning_rate]
    peer = [sys.executable, "-m", "benchmarks.peers.trl_offline", name, *shared]

    blocks, hidden, vocabulary = matrix_sizes(SMOL)
    cpu, passes = torch.device("cpu"), 8.0 if name == "dpo" else 6.0  # DPO also runs its reference
    packed = [collate(b, cpu, packed=True, include_prompt=name == "orpo") for b in batches]
    products = [blocks * b.input_ids.numel() + hidden * vocabulary * len(b.rows) for b in packed]
    return Job(script, flags, peer, [passes * x for x in products])
