"""One decoding step for a batch of short answers, compared with transformers and llama.cpp."""

import shutil
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from benchmarks import common
from benchmarks.common import CHAT_MODEL, DTYPE
from benchmarks.jobs import matrix_sizes
from rlhf.fast.decoders import choose_decoder
from rlhf.fast.layers import decoding_weights
from rlhf.fast.process import tune_process
from rlhf.flags.groups import TuningFlags
from rlhf.pretrained import load_policy

SEQUENCES, PROMPT, STEPS = 36, 50, 16
TOKENS = torch.arange(SEQUENCES)


def seconds_each(step: Callable[[], Any]) -> float:
    start = time.perf_counter()
    for _ in range(STEPS):
        step()
    return (time.perf_counter() - start) / STEPS


@torch.no_grad()
def our_step(policy: Any) -> float:
    with decoding_weights(policy):
        decoder = choose_decoder(policy, PROMPT + STEPS)(policy, SEQUENCES, PROMPT + STEPS)
        decoder.prefill([list(range(PROMPT))] * SEQUENCES)
        return seconds_each(partial(decoder.decode_step, TOKENS))


@torch.no_grad()
def stock_step(net: Any) -> float:
    """The forward pass that `generate` makes for each token."""
    cache = DynamicCache(config=net.config)
    net(torch.arange(PROMPT)[None], cache=cache)
    cache.reorder_cache(torch.zeros_like(TOKENS))
    return seconds_each(partial(net, TOKENS[:, None], cache=cache))


def decoding_steps(work: Path, rounds: int) -> dict[str, float]:
    """The median seconds of each, taking turns. No side's time includes drawing the tokens."""
    tokenizer, timers = AutoTokenizer.from_pretrained(CHAT_MODEL), {}
    for name, lora in {"ours": False, "ours, under LoRA": True}.items():
        flags = TuningFlags(model_name_or_path=CHAT_MODEL, device="cpu", use_peft=lora)
        timers[name] = partial(our_step, load_policy(flags, tokenizer))
    stock = AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=DTYPE)
    timers["transformers"] = partial(stock_step, stock)
    if shutil.which("llama-batched-bench"):
        from benchmarks.peers import llama_cpp

        llama_cpp.write_gguf(CHAT_MODEL, DTYPE, path := work / "timing.gguf")
        timers["llama.cpp"] = partial(llama_cpp.step_seconds, path, SEQUENCES, PROMPT, STEPS)
    else:
        print("llama.cpp is left out, as llama-batched-bench is not on the path")
    turns = [{name: timer() for name, timer in timers.items()} for _ in range(1 + rounds)]
    return {name: statistics.median(turn[name] for turn in turns[1:]) for name in timers}


def main() -> None:
    args = common.options(__doc__).parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    tune_process()
    rate = common.matmul_rate(DTYPE)
    print(f"{DTYPE} matrix products: {rate / 1e9:.0f} GFLOP/s")
    blocks, hidden, vocabulary = matrix_sizes(CHAT_MODEL)
    least = 2 * (blocks + hidden * vocabulary) * SEQUENCES / rate
    times = decoding_steps(args.work, rounds=5).items()
    rows = [[name, round(1000 * x), f"{least / x:.0%}"] for name, x in times]
    common.table([f"a decoding step for {SEQUENCES} sequences", "ms", "of matmul rate"], rows)


if __name__ == "__main__":
    main()
