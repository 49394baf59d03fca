"""Randomly initialised models whose tokens are letters, for benchmarks that download nothing."""

import random
import string
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks.common import write_rows


def save_model(
    folder: Path, family: str, letters: str = string.ascii_lowercase, seed: int = 0, **sizes: Any
) -> Path:
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(["</s>", *letters])}, []))
    core.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(folder)
    settings = {"vocab_size": len(letters) + 1, "bos_token_id": 0, "eos_token_id": 0} | sizes
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings)).save_pretrained(
        folder
    )
    return folder


def save_pairs(path: Path, count: int, length: int) -> Path:
    """Rows that every script can use. Each part has up to `length` letters."""
    rng = random.Random(0)

    def text() -> str:
        return "".join(rng.choices(string.ascii_lowercase, k=rng.randint(length // 2, length)))

    return write_rows(
        path, [{"prompt": text(), "chosen": text(), "rejected": text()} for _ in range(count)]
    )


def reward(prompts: list[str], completions: list[str], **_: list) -> list[float]:
    return [float(text.count("a")) for text in completions]
