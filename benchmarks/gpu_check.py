"""One check for whoever has a GPU: random weights, nothing to install, no network, a few minutes.

Each result is printed as it comes. A fast path that has turned itself off is a failure here.
"""

import argparse
import importlib.util
import random
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers as hf
from torch.nn.parallel import DistributedDataParallel

from benchmarks import common, decoding, fused, random_models
from benchmarks.common import train_here
from rlhf.batch import Batch, Example, Sequence
from rlhf.ddp import prepare_for_ddp
from rlhf.fast.cuda import uses_triton
from rlhf.fast.decoders import GraphedDecoder, PackedDecoder, choose_decoder
from rlhf.fast.gpu_packing import has_flash
from rlhf.fast.probes import relative_error
from rlhf.fast.process import tune_process
from rlhf.flags.groups import TuningFlags
from rlhf.generate import Sampling, generate
from rlhf.model import Policy
from rlhf.pretrained import load_policy
from rlhf.run.saving.folder import Folder
from rlhf.run.saving.record import installed_versions

CUDA = torch.cuda.is_available()
HALF = "float16" if common.DTYPE == "float16" else "bfloat16"
TOLERANCE = 0.05  # in 16 bits
SCRIPTS = ("sft", "orpo", "reward", "ilql", "ppo")
Result = tuple[bool | None, str]  # passed, failed or (None) skipped; and what was seen


@dataclass
class Setup:
    work: Path
    tiny: bool

    def __post_init__(self) -> None:
        self.length, self.batch_size = (16, 4) if self.tiny else (256, 32)
        self.model = random_models.save_shape(self.work / "model", "tiny" if self.tiny else "135M")
        self.pairs = random_models.save_pairs(self.work / "pairs.jsonl", 256, self.length)
        self.tokenizer = hf.AutoTokenizer.from_pretrained(self.model)

    def policy(self, dtype: str = HALF, model: Path | None = None, **flags: Any) -> Policy:
        args = TuningFlags(model_name_or_path=str(model or self.model), torch_dtype=dtype, **flags)
        return load_policy(args, self.tokenizer)

    def texts(self, count: int, seed: int = 0) -> list[list[int]]:
        rng, n = random.Random(seed), self.length
        return [rng.choices(range(1, 27), k=rng.randint(n // 2, n)) for _ in range(count)]

    def examples(self, count: int) -> list[Example]:
        """Pairs, so that attention has shared prompts to get right."""
        parts = zip(*(self.texts(count, seed) for seed in range(3)), strict=True)
        return [Example([Sequence.join(p, a), Sequence.join(p, b)]) for p, a, b in parts]

    def flags(self, script: str) -> dict[str, Any]:
        flags: dict[str, Any] = {"model_name": self.model, "train_file": self.pairs}
        flags |= {"cache_dir": self.work} | common.FULL_WORK.get(script, {})
        flags |= {"max_steps": 6, "batch_size": self.batch_size, "torch_dtype": HALF}
        flags |= {"validation_split_percentage": 0, "gradient_checkpointing": False}
        if script != "reward":
            flags |= {"max_new_tokens": self.length // 4, "num_eval_prompts": 2}
            flags |= {"reward_fn": f"{random_models.__file__}:reward"}
        if script == "ppo":
            flags |= {"mini_batch_size": self.batch_size // 2, "ppo_epochs": 2}
        return flags | {"micro_batch_tokens": 16384}


def fast_paths(setup: Setup) -> Result:
    policy = setup.policy()
    found = {"packing": policy.packed, "the fused head": policy.transform is not None}
    generate(policy, setup.tokenizer, [[1]], [[0]], Sampling(2, []))
    fastest = GraphedDecoder if CUDA else PackedDecoder
    found[fastest.__name__] = choose_decoder(policy, 8) is fastest
    if CUDA:
        found["Triton"] = uses_triton(policy.device)
    if CUDA and HALF == "bfloat16" and torch.backends.cuda.is_flash_attention_available():
        found["flash attention"] = has_flash(policy.device, policy.dtype, 64)
    return all(found.values()), ", ".join(f"{k} {'on' if x else 'OFF'}" for k, x in found.items())


def greedy_sampling(setup: Setup) -> Result:
    """In fp32, the same tokens. In 16 bits, a token that is the best one but for rounding."""
    prompts, new = setup.texts(6), 4 if setup.tiny else 20
    inputs = (setup.tokenizer, prompts, [[0]] * len(prompts), Sampling(new, [], temperature=0))
    exact, half = (generate(setup.policy(t), *inputs, batch_size=4) for t in ("float32", HALF))
    stock = hf.AutoModelForCausalLM.from_pretrained(setup.model, dtype=torch.float32)
    stock.to("cuda" if CUDA else "cpu").generation_config.eos_token_id = None
    same, gap = 0, 0.0
    for prompt, a, b in zip(prompts, exact, half, strict=True):
        ids = torch.tensor([prompt + b.ids], device=stock.device)
        start = ids[:, : len(prompt)]
        want = stock.generate(start, attention_mask=start > 0, max_new_tokens=new, pad_token_id=0)
        same += want[0].tolist() == prompt + a.ids
        logits = stock(ids).logits[0, len(prompt) - 1 : -1].detach()
        gap = max(gap, (logits.amax(1) - logits[range(new), b.ids]).max().item())
    seen = f"{same} of {len(prompts)} equal generate's; in {HALF}, {gap:.3f} nats off at most"
    return same == len(prompts) and gap < 2 * TOLERANCE, seen


def logp_and_gradient(policy: Any, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
    logp = policy(batch).logp
    logp.sum().backward()
    return logp.detach(), torch.cat([p.grad.flatten() for p in policy.parameters()])


def half_against_fp32(family: str, setup: Setup) -> Result:
    """Packed and fused in 16 bits, against padded and plain in fp32."""
    model = setup.model if family == "Llama" else random_models.save_like_gpt2(setup.work / "gpt2")
    half, exact = setup.policy(model=model), setup.policy("float32", model, fused_logprobs=False)
    exact.packed, examples = False, setup.examples(4)
    return agree(half, exact, examples)


def agree(policy: Policy, other: Policy, examples: list[Example]) -> Result:
    got, want = (logp_and_gradient(x, x.collate(examples)) for x in (policy, other))
    rms, error = (got[0] - want[0]).square().mean().sqrt().item(), relative_error(got[1], want[1])
    return max(rms, error) < TOLERANCE, f"log-probs {rms:.3f} rms apart, gradients {error:.1%}"


def compiled_against_eager(setup: Setup) -> Result:
    if not CUDA:
        return None, "needs a GPU"
    return agree(setup.policy(compile=True), setup.policy(), setup.examples(4))


def memory_formula(policy: Policy, batch: Batch, checkpointing: bool) -> float:
    """The bytes that docs/gpu.md gives for training a Llama on one rank, in 16 bits."""
    trained = sum(p.numel() for p in policy.parameters() if p.requires_grad)
    frozen = sum(p.nbytes for p in policy.parameters() if not p.requires_grad)
    config, head = policy.net.config, policy.net.get_output_embeddings().weight
    layers, block = config.num_hidden_layers, 18 * config.hidden_size + 8 * config.intermediate_size
    each = 4 * config.hidden_size * layers + block if checkpointing else layers * block
    copied = head.numel() * head.requires_grad if checkpointing else trained
    activations = each * batch.input_ids.numel() + 2 * copied
    logits = 2 * len(batch.rows) * policy.vocab_size + 4 * head.numel() * head.requires_grad
    return 16 * trained + frozen + activations + logits


def memory(flags: dict[str, Any], setup: Setup) -> Result:
    """The peak of two AdamW steps, against the formula of docs/gpu.md."""
    if not CUDA:
        return None, "needs a GPU"
    if flags.get("load_in_4bit") and not importlib.util.find_spec("bitsandbytes"):
        return None, "needs bitsandbytes"
    peak, policy = common.PeakMemory(), setup.policy(**flags)
    loading, batch = peak.bytes(), policy.collate(setup.examples(8))
    optimizer = torch.optim.AdamW([p for p in policy.parameters() if p.requires_grad], fused=True)
    for _ in range(3):  # the second backward finds gradients there, as a second micro-batch does
        policy(batch).logp.mean().backward()
        optimizer.step()
    want = memory_formula(policy, batch, flags.get("gradient_checkpointing", False))
    seen = f"{peak.bytes() / 1e9:.2f} GB, formula {want / 1e9:.2f}; loading {loading / 1e9:.2f}"
    return 0.7 < peak.bytes() / want < 1.15, seen


def gap(got: dict[str, float], want: dict[str, float]) -> float:
    """The larger of the loss's and the gradient norm's, which a wrong backward would move."""
    floors = {"loss": 1, "grad_norm": 1e-6}  # a loss may lie near 0
    return max(abs(got[k] - want[k]) / max(abs(want[k]), floors[k]) for k in floors)


def script_steps(script: str, setup: Setup) -> Result:
    """Six steps, then the last two again from a checkpoint, then with plain logits."""
    flags, run, runs = setup.flags(script), setup.work / script / "run", {}
    peak = common.PeakMemory()
    runs["fused"] = rows = train_here(script, run, save_steps=4, **flags), peak.bytes()
    shutil.rmtree(run / "checkpoint-6")
    Folder(run).remove_model()  # or there would be nothing to resume
    resumed = train_here(script, run, resume=True, save_steps=0, **flags)
    if resumed[:4] != rows[0][:4]:
        return False, "the resumed run started afresh"
    gaps = {"resumed": gap(resumed[5], rows[0][5])}  # after an update by the restored optimizer
    if script != "reward":  # which has no vocabulary head
        peak, flags = common.PeakMemory(), flags | {"fused_logprobs": False, "save_steps": 0}
        runs["plain"] = train_here(script, run.parent / "plain", **flags), peak.bytes()
        gaps["against plain"] = gap(rows[0][0], runs["plain"][0][0])
    shutil.rmtree(run.parent)
    seen = [
        f"{name} {250 * sum(row['step_time'] for row in log[2:]):.0f} ms, {size / 1e9:.1f} GB"
        for name, (log, size) in runs.items()
    ]
    seen += [f"{name} {x:.0e}" for name, x in gaps.items()]
    return all(x <= TOLERANCE for x in gaps.values()), "; ".join(seen)


def nccl(setup: Setup) -> Result:
    if not (CUDA and dist.is_nccl_available()):
        return None, "needs a GPU and nccl"
    if torch.cuda.device_count() > 1:
        flags, two = setup.flags("sft"), setup.work / "two"
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node", 2]
        words = common.words(output_dir=two, shard_optimizer=True, **flags)
        common.execute([sys.executable, *torchrun, "train_sft.py", *words])
        error = gap(common.read_steps(two)[-1], train_here("sft", setup.work / "one", **flags)[-1])
        return error <= TOLERANCE, f"two GPUs are {error:.0e} from one"
    policy, alone = setup.policy(), setup.policy()
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = DistributedDataParallel(policy, **prepare_for_ddp(policy))
        batch = policy.collate(setup.examples(2))
        error = relative_error(*(logp_and_gradient(m, batch)[1] for m in (model, alone)))
        generate(policy, setup.tokenizer, [[1]], [[0]], Sampling(4, []))  # beside nccl's threads
    finally:
        dist.destroy_process_group()
    return error <= TOLERANCE, f"one GPU, so a group of one: gradients {error:.0e} from no group"


def four_bits(setup: Setup) -> Result:
    if not (importlib.util.find_spec("bitsandbytes") and importlib.util.find_spec("accelerate")):
        return None, "needs bitsandbytes and accelerate"
    flags = setup.flags("ppo") | {"use_peft": True, "load_in_4bit": True, "max_steps": 2}
    first, second = train_here("ppo", setup.work / "4bit", save_steps=0, **flags)
    moved = first["objective/kl"] == 0 != second["objective/kl"] and not second["skipped_steps"]
    return moved, f"PPO's KL goes from {first['objective/kl']} to {second['objective/kl']:.1e}"


def fused_speed(setup: Setup) -> Result:
    names = ["ours", "plain"] if setup.tiny else ["ours", "plain", "compiled"]
    results = fused.compare(names, *((16, 500, 16, 1) if setup.tiny else (4096, 128_000, 2048, 10)))
    return True, "ms (GB): " + ", ".join(f"{name} {fused.cell(x)}" for name, x in results.items())


def decoding_speed(setup: Setup) -> Result:
    job = (2, 2, 3, 9, 4) if setup.tiny else decoding.JOBS["rollouts"]
    [[_, ours, lora, theirs, _]] = decoding.compare(str(setup.model), {"": job}, repeats=1)
    return True, f"{ours:.2f} s, under LoRA {lora:.2f}, generate {theirs:.2f}"


CHECKS: dict[str, Callable[[Setup], Result]] = {
    "fast paths": fast_paths,
    "greedy sampling": greedy_sampling,
    f"{HALF}, Llama": partial(half_against_fp32, "Llama"),
    f"{HALF}, logits like GPT-2's": partial(half_against_fp32, "GPT-2"),
    "--compile": compiled_against_eager,
    "memory": partial(memory, {}),
    "memory, checkpointing": partial(memory, {"gradient_checkpointing": True}),
    "memory, LoRA": partial(memory, {"use_peft": True}),
    "memory, 4 bits": partial(memory, {"use_peft": True, "load_in_4bit": True}),
    **{f"train_{script}.py": partial(script_steps, script) for script in SCRIPTS},
    "nccl": nccl,
    "4 bits": four_bits,
    "fused operation": fused_speed,
    "decoding": decoding_speed,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a size that a CPU runs in seconds")
    parser.add_argument("--only", nargs="+", default=[""], help="checks whose names hold these")
    args, began, failed = parser.parse_args(), time.monotonic(), False
    if not (CUDA or args.tiny):
        sys.exit("There is no GPU here. Add --tiny to try the check itself on the CPU.")
    tune_process()
    print(torch.cuda.get_device_name() if CUDA else "CPU", installed_versions())
    hf.logging.disable_progress_bar()
    common.table(["check", "result", "seen"], [])
    with tempfile.TemporaryDirectory() as work:
        setup = Setup(Path(work), args.tiny)
        for name in [name for name in CHECKS if any(part in name for part in args.only)]:
            try:
                passed, seen = CHECKS[name](setup)
            except (Exception, SystemExit) as error:  # the other checks still have much to tell
                traceback.print_exc()
                passed, seen = False, type(error).__name__
            common.row([name, {True: "ok", False: "FAILED", None: "skipped"}[passed], seen])
            failed |= passed is False
    print(f"{'FAILED' if failed else 'Passed'}, in {time.monotonic() - began:.0f} seconds.")
    sys.exit(failed)


if __name__ == "__main__":
    main()
