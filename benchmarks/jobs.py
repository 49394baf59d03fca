"""The jobs on which we meet the peers: our flags, the same rows for the peer, and the work done."""

import json
import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer

from benchmarks import common
from benchmarks.common import DISTILGPT2, DTYPE, JUDGE, SMOL, write_rows
from rlhf.batch import collate
from rlhf.data import load_data
from rlhf.flags import parse

PEER_SCRIPTS = Path(__file__).parent / "peers"
SAME_AS_PEER: dict[str, dict[str, Any]] = {"sft": {}, "orpo": {"beta": 0.25}}
SAME_AS_PEER["dpo"] = {"nll_weight": 0}
SAME_AS_PEER["ilql"] = common.TRLX_ILQL
SENTIMENT = common.TRL_PPO | {
    "model_name_or_path": DISTILGPT2,
    **common.JUDGED,
    "batch_size": 32,
    "mini_batch_size": 16,
    "ppo_epochs": 4,
    "max_new_tokens": 24,
    "learning_rate": 5e-5,
    "num_eval_prompts": 0,
}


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


def sentiment_prompts(imdb: str, work: Path) -> Path:
    prompts = [{"prompt": " ".join(row["text"].split()[:4])} for row in common.read_rows(imdb)]
    return write_rows(work / "sentiment_prompts.jsonl", prompts)


def ppo_job(imdb: str, work: Path, steps: int, seed: int = 0, dtype: str = DTYPE) -> Job:
    flags = SENTIMENT | {"train_file": sentiment_prompts(imdb, work), "max_steps": steps}
    flags |= {"seed": seed, "torch_dtype": dtype}
    # Decoding, the old policy and the reference; then four passes, forward and backward.
    flops = rollout_flops(DISTILGPT2, 32 * 27.5, 32 * 23.5, 32 * 27.5, forwards=3 + 4 * 3)
    return Job("train_ppo", flags, trl_ppo(flags, work), [flops] * steps)


def trl_ppo(flags: dict[str, Any], work: Path) -> list[Any]:
    python = common.peer_python("trl-0.9.6", work)
    return [python, PEER_SCRIPTS / "trl_ppo.py", json.dumps(flags, default=str)]


def rollout_flops(model: str, tokens: float, scored: float, judged: float, forwards: int) -> float:
    (blocks, hidden, vocabulary), judge = matrix_sizes(model), matrix_sizes(JUDGE)[0]
    return 2 * forwards * (blocks * tokens + hidden * vocabulary * scored) + 2 * judge * judged


def long_ppo_job(imdb: str, work: Path, steps: int, dtype: str = DTYPE) -> Job:
    """SmolLM2 continues 32 to 224 tokens of a review, with one pass of updates.

    Every step has the same prompts, so both sides do equal work however they shuffle.
    """
    count, new = 8, 128
    tokenizer, lengths = AutoTokenizer.from_pretrained(SMOL), np.linspace(32, 224, count, dtype=int)
    reviews = (tokenizer.encode(row["text"], verbose=False) for row in common.read_rows(imdb))
    pairs = zip((ids for ids in reviews if len(ids) > 400), lengths, strict=False)
    prompts = [{"prompt": tokenizer.decode(ids[:length])} for ids, length in pairs]
    flags = SENTIMENT | {"model_name_or_path": SMOL, "max_steps": steps, "torch_dtype": dtype}
    flags |= {"train_file": write_rows(work / "long_prompts.jsonl", prompts), "seed": 0}
    flags |= {"batch_size": count, "mini_batch_size": count, "ppo_epochs": 1}
    flags |= {"max_new_tokens": new, "learning_rate": 1e-6, "validation_split_percentage": 0}
    tokens = int(lengths.sum()) + count * new
    flops = rollout_flops(SMOL, tokens, count * new, tokens, forwards=3 + 3)
    return Job("train_ppo", flags, trl_ppo(flags, work), [flops] * steps)


def grpo_job(work: Path, steps: int, dtype: str = DTYPE) -> Job:
    """The word problems, six answers to each of six, from step 20 on, when many groups tie.

    The learning rate is so low that both sides go on sampling from the same policy.
    """
    script, start = "examples.train_grpo", work / "grpo_start"
    flags = {"config": "grpo_word_problems", "lr_scheduler_type": "constant", "num_eval_prompts": 0}
    flags |= {"temperature": 0.8, "lora_rank": 32, "torch_dtype": dtype, "max_new_tokens": 24}
    flags |= {"batch_size": 6, "group_size": 6, "mini_batch_size": 36, "missing_eos_penalty": 0.5}
    flags |= {"sampling_batch_size": 64, "learning_rate": 3e-4}
    if not (start / "config.json").exists():
        common.train(script, start, **flags, max_steps=20, seed=10, merge_lora=True)
    flags |= {"model_name_or_path": start, "max_steps": steps, "learning_rate": 1e-6}
    theirs = json.dumps(flags, default=str)
    peer = [common.peer_python("trl-1.20", work), PEER_SCRIPTS / "trl_grpo.py", theirs]
    return Job(script, flags, peer, [])


def offline_job(
    name: str, rows: str, work: Path, steps: int, dtype: str = DTYPE, longest: int = 10**6
) -> Job:
    """sft, orpo, dpo or ilql. The peer gets the very batches that our script will draw.

    Rows of more than `longest` characters are left out.
    """
    kept = [row for row in common.read_rows(rows) if len(str(row)) <= longest][:2000]
    script = f"examples.train_{name}" if name == "dpo" else f"train_{name}"
    flags: dict[str, Any] = {"model_name_or_path": SMOL, "max_steps": steps, "torch_dtype": dtype}
    flags |= {"train_file": write_rows(work / f"{name}_rows.jsonl", kept)}
    flags |= {"batch_size": 8 if name == "sft" else 4, "validation_split_percentage": 0}
    flags |= SAME_AS_PEER[name] | {"max_length": 2048 if name in ("orpo", "dpo") else 1024}
    flags |= {"learning_rate": 2e-5, "lr_scheduler_type": "constant", "weight_decay": 0}
    flags |= {"adam_beta2": 0.999, "gradient_checkpointing": False, "num_eval_prompts": 0}
    if name == "ilql":  # one idle step saves random heads, from which both sides start
        start = work / "ilql_start"
        flags |= {"model_name_or_path": DISTILGPT2, "learning_rate": 1e-6}
        if not (start / "config.json").exists():
            common.train(
                script, start, **flags | {"learning_rate": 0, "max_steps": 1, "batch_size": 1}
            )
        flags["model_name_or_path"] = start

    args = parse(import_module(script).Args, common.words(**flags))
    data = load_data(args, {"sft": "answers", "ilql": "rewarded"}.get(name, "pairs"))  # type: ignore[arg-type]
    batches = [data.examples(step) for step in range(1, steps + 1)]
    drawn = [{"sequences": [vars(s) for s in e.sequences]} for batch in batches for e in batch]
    drawn_file = write_rows(work / f"{name}_batches.jsonl", drawn)
    shared = [dtype, args.model_name_or_path, drawn_file, args.batch_size, args.learning_rate]
    if name == "ilql":
        peer = [sys.executable, PEER_SCRIPTS / "plain_ilql.py", *shared]
    else:
        peer = [
            common.peer_python("trl-1.20", work),
            PEER_SCRIPTS / "trl_offline.py",
            name,
            *shared,
        ]

    blocks, hidden, vocabulary = matrix_sizes(args.model_name_or_path)
    heads = hidden * vocabulary + (name == "ilql") * 2 * hidden * (2 * vocabulary + 3 * hidden)
    packed = [
        collate(b, torch.device("cpu"), packed=True, include_prompt=name == "orpo") for b in batches
    ]
    flops = [6.0 * (blocks * b.input_ids.numel() + heads * len(b.rows)) for b in packed]
    return Job(script, flags, peer, flops)
