"""How busy we keep a GPU, on a random Llama of 1B weights. It installs and downloads nothing.

Each script runs once, and changes its way of computing from step to step, so the ways take turns
on one model and one batch. Then come a profile, a plain transformers loop, a GRPO step at its
defaults, the fused operation and its peers, and sampling.
"""

import argparse
import gc
import itertools
import statistics
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers as hf

from benchmarks import common, decoding, fused, random_models
from rlhf.fast.compiled_packing import CompiledPacking
from rlhf.fast.cuda import uses_triton
from rlhf.fast.gpu_packing import packing_for
from rlhf.fast.process import tune_process
from rlhf.logprobs import fused_logprobs, plain_logprobs
from rlhf.lora import is_linear
from rlhf.model import backbone_of
from rlhf.run import Run
from rlhf.run.saving.record import installed_versions

CUDA = torch.cuda.is_available()
SCRIPTS = ("sft", "orpo", "reward", "ilql", "ppo")
BLOCKS = {"eager": packing_for, "compiled": CompiledPacking}
HEADS = {"fused": fused_logprobs, "plain": plain_logprobs}
WARM_UP = 2  # turns; in the second, every graph has met a second batch


def matrix_weights(module: Any) -> int:
    return sum(layer.weight.numel() for layer in module.modules() if is_linear(layer))


@dataclass
class Turns:
    """Steers one run, and notes the tokens and the useful arithmetic of each step."""

    ways: list[tuple[str, str]]
    profile: Any = None  # of the last step, which is not timed
    tokens: Counter = field(default_factory=Counter)  # by step
    flops: Counter = field(default_factory=Counter)

    def way_of(self, step: int) -> tuple[str, str]:
        return self.ways[(step - 1) % len(self.ways)]

    def steps(self, run: Run, steps: Iterator[int]) -> Iterator[int]:
        model = run.model
        if not model.packed:
            raise RuntimeError("packing has turned itself off, so nothing would be compiled")
        blocks = matrix_weights(backbone_of(model.net))
        heads = matrix_weights(model.net) - blocks
        heads += matrix_weights(model.heads.q) if hasattr(model.heads, "q") else 0

        def note(module: Any, inputs: Any) -> None:
            """Only matrix products count: not attention, sampling or anything done twice."""
            tokens, trains = inputs[0].input_ids.numel(), torch.is_grad_enabled()
            self.tokens[run.step] += tokens * trains
            products = blocks * tokens + heads * len(inputs[0].rows)
            self.flops[run.step] += (6 if trains else 2) * products

        model.register_forward_pre_hook(note)
        for step in steps:
            block, head = self.way_of(step)
            model.packing, model.logprobs = BLOCKS[block], HEADS[head]
            if hasattr(model.heads, "logprobs"):
                model.heads.logprobs = HEADS[head]
            with self.profile if self.profile and step == run.total_steps else nullcontext():
                yield step


def race(script: str, work: Path, timed: int, rate: float, profile: Any, **flags: Any) -> None:
    heads = ["fused"] if script == "reward" else HEADS  # which has no vocabulary head
    turns = Turns(list(itertools.product(reversed(BLOCKS), heads)), profile)
    flags |= common.FULL_WORK.get(script, {})
    flags |= {"max_steps": (WARM_UP + timed) * len(turns.ways) + 1, "compile": True}
    if script != "reward":
        flags |= {"num_eval_prompts": 0, "reward_fn": f"{random_models.__file__}:reward"}
    if script == "ppo":
        flags |= {"max_new_tokens": 32, "mini_batch_size": flags["batch_size"], "ppo_epochs": 2}
    if script == "ilql":  # two tables for Q would be as large as the model
        flags |= {"head_width": 256}
    steps = Run.steps
    with (
        patch.object(Run, "steps", lambda run: turns.steps(run, steps(run))),
        patch.object(Run, "save_model", Run.close),
    ):
        log = common.train_here(script, work / script, **flags)[WARM_UP * len(turns.ways) : -1]
    for way in turns.ways:
        rows = [row for row in log if turns.way_of(row["step"]) == way]
        seconds = statistics.median(row["step_time"] for row in rows)
        tokens, flops = (
            statistics.fmean(counts[row["step"]] for row in rows)
            for counts in (turns.tokens, turns.flops)
        )
        speed = [
            f"{1000 * seconds:.0f}",
            f"{tokens / seconds:,.0f}",
            f"{flops / seconds / rate:.0%}",
        ]
        common.row([script, *way, *speed])


def plain_sft(model: Path, rows: list[dict[str, str]], timed: int) -> float:
    """The seconds of an SFT step in transformers alone, with padding and full logits."""
    net = hf.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).to(common.DEVICE)
    tokenizer = hf.AutoTokenizer.from_pretrained(model, pad_token="</s>")
    texts = [row["prompt"] + row["chosen"] for row in rows]
    inputs = tokenizer(texts, padding=True, return_tensors="pt").to(common.DEVICE)
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    optimizer = torch.optim.AdamW(net.parameters(), 1e-6, fused=True)

    def step() -> None:
        with torch.autocast(net.device.type, torch.bfloat16, enabled=common.DTYPE == "bfloat16"):
            loss = net(inputs["input_ids"], inputs["attention_mask"], labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return common.race({"plain": step}, timed)["plain"]


def default_grpo(work: Path, tiny: bool) -> None:
    """64 prompts × 8 answers × 512 tokens, with the batch sizes left to the defaults."""
    prompts, length = (2, 4) if tiny else (64, 512)
    flags: dict[str, Any] = {"batch_size": prompts, "max_new_tokens": length, "max_steps": 3}
    flags["model_name"] = random_models.save_shape(work / "small", "tiny" if tiny else "0.5B")
    flags["train_file"] = random_models.save_pairs(work / "prompts.jsonl", 256, 128)
    flags |= {"reward_fn": f"{random_models.__file__}:reward", "num_eval_prompts": 0}
    last = common.train_here("examples.train_grpo", work / "grpo", cache_dir=work, **flags)[-1]
    print(
        "A GRPO step, in seconds:",
        {name: round(x, 2) for name, x in last.items() if "time" in name},
    )


@contextmanager
def section(name: str, failed: list[str]) -> Iterator[None]:
    """Time on a GPU is scarce, so a failure is printed and the other sections still run."""
    try:
        yield
    except (Exception, SystemExit):
        traceback.print_exc()
        failed.append(name)
    gc.collect()  # the next section needs this one's memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a size that a CPU can run")
    parser.add_argument("--shape", default="1B", choices=random_models.SHAPES)
    parser.add_argument("--scripts", nargs="+", default=SCRIPTS, choices=SCRIPTS)
    args, began = parser.parse_args(), time.monotonic()
    if not (CUDA or args.tiny):
        sys.exit("There is no GPU here. Add --tiny to try the benchmark itself on the CPU.")
    tune_process()
    hf.logging.disable_progress_bar()
    rows, length, timed = (4, 16, 1) if args.tiny else (24, 256, 5)
    rate = common.matmul_rate(common.DTYPE, 64 if args.tiny else 8192, common.DEVICE)
    print(torch.cuda.get_device_name() if CUDA else "CPU", installed_versions())
    print(f"{common.DTYPE} matrix products: {rate / 1e12:.3g} TFLOP/s")
    print(f"Triton kernels: {'on' if uses_triton(common.DEVICE) else 'OFF'}\n")
    failed: list[str] = []
    common.table(["script", "blocks", "head", "ms a step", "tokens a second", "of that rate"], [])
    with tempfile.TemporaryDirectory() as folder:
        work, profile = Path(folder), torch.profiler.profile()
        model = random_models.save_shape(work / "model", "tiny" if args.tiny else args.shape)
        flags = {"model_name": model, "cache_dir": work, "batch_size": rows, "save_steps": 0}
        flags |= {"train_file": random_models.save_pairs(work / "pairs.jsonl", rows, length)}
        flags |= {"validation_split_percentage": 0, "gradient_checkpointing": False}
        flags |= {"micro_batch_tokens": 10240, "learning_rate": 1e-6}
        for script in args.scripts:
            with section(script, failed):
                watched = profile if script == args.scripts[0] else None
                race(script, work, timed, rate, watched, **flags)

        with section("the profile", failed):
            print(f"\nA compiled step of {args.scripts[0]}:")
            order = "self_device_time_total" if CUDA else "self_cpu_time_total"
            print(profile.key_averages().table(order, row_limit=15, max_name_column_width=40))

        with section("plain transformers", failed):
            seconds = plain_sft(model, common.read_log(work, "pairs"), timed)
            print(f"The SFT step in plain transformers: {1000 * seconds:.0f} ms")

        with section("GRPO", failed):
            default_grpo(work, args.tiny)

        case = (16, 500, 16, 1) if args.tiny else (4096, 128_000, 2048, 10)
        common.table(["the fused operation", "ms (GB)"], [])
        for name in ["ours"] if args.tiny else fused.contenders():
            with section(name, failed):
                common.row([name, fused.cell(fused.compare([name], *case)[name])])

        with section("sampling", failed):
            print()
            jobs: Any = {"tiny": (2, 2, 3, 9, 4)} if args.tiny else decoding.JOBS
            common.table(decoding.HEADER, decoding.compare(str(model), jobs, repeats=1))
    print(f"\nDone in {time.monotonic() - began:.0f} seconds.")
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
