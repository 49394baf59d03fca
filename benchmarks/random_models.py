"""Randomly initialised models whose tokens are letters, for benchmarks that download nothing."""

import random
import string
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks.common import DEVICE, write_rows

SIZES = """hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads
    vocab_size""".split()
SHAPES = {
    "tiny": (64, 64, 2, 4, 2, 100),
    "135M": (576, 1536, 30, 9, 3, 49152),  # as SmolLM2-135M
    "0.5B": (896, 4864, 24, 14, 2, 151936),  # as Qwen2.5-0.5B
    "1B": (2048, 8192, 16, 32, 8, 128256),  # as Llama 3.2 1B
}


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


def save_shape(folder: Path, name: str) -> Path:
    """A Llama, stored in bf16 as most are."""
    sizes: dict[str, Any] = dict(zip(SIZES, SHAPES[name], strict=True))
    sizes["initializer_range"] = sizes["hidden_size"] ** -0.5 / 2  # so that context matters
    with DEVICE:  # a CPU would take a minute to draw a billion weights
        return save_model(folder, "llama", dtype="bfloat16", tie_word_embeddings=True, **sizes)


def save_like_gpt2(folder: Path) -> Path:
    """As in GPT-2, one huge hidden feature meets the head's mean row: all logits are near −120."""
    save_model(folder, "gpt2", n_embd=64, n_head=2, n_layer=2, vocab_size=3001)
    net = AutoModelForCausalLM.from_pretrained(folder)
    net.transformer.ln_f.bias.data[0] = 300
    net.lm_head.weight.data[:, 0] = -0.4 + torch.randn(3001) / 300
    net.save_pretrained(folder)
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
    """Even a few short answers differ in it, so that every step has a gradient."""
    return [sum(map(ord, text)) % 97 / 97 for text in completions]
