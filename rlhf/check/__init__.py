"""Is a copy of a script right? Its result must not depend on how the work is divided.

    python -m rlhf.check SCRIPT.py [flags]

This trains a tiny model for a few steps on one rank, and again on two ranks, with small
micro-batches, and stopped and resumed. It says which runs differ, and the likely cause. The flags
go to the script. It cannot tell whether the loss is the one that you meant.
"""

import json
import math
import multiprocessing
import os
import random
import re
import runpy
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from rlhf.flags import TrainingFlags
from rlhf.flags.parser import declared
from rlhf.messages import UserError
from rlhf.run import Run

# Eleven rows in steps of five, or five rollouts in twos, leave one rank with nothing at times.
SETTINGS = {"batch_size": 5, "mini_batch_size": 2, "max_steps": 4, "learning_rate": 3e-4}
SETTINGS |= {"max_train_samples": 11, "validation_split_percentage": 20, "num_eval_prompts": 3}
SETTINGS |= {"max_new_tokens": 6, "warmup_steps": 0}
STOP_AFTER, TIMEOUT = 2, 120  # steps, and seconds
SLOW_IMPORTS = ["rlhf.run", "torch._dynamo", "transformers.models.llama.modeling_llama"]
SMALL = ["--micro_batch_tokens", "1"]
CAUSES = {
    "two ranks": "a loss that lacks `* world_size()`, a count or statistic of one rank's share, a "
    "mean over an empty micro-batch, or a call that only some ranks make",
    "small micro-batches": "a mean or a normalisation over the micro-batch, in place of a sum "
    "divided by a count of the whole update",
    "both at once": "ranks that run different numbers of micro-batches: only the last backward of "
    "a loop may sync the gradients, and no call inside it may wait for other ranks",
    "stopped and resumed": "state that run.keep was not given, or a copy of the starting weights "
    "(a Reference) made after run.keep has restored later ones",
}
RANDOM = "random numbers that are not a function of --seed and the step: a plain repeat differs too"


def make_inputs(flags: type, folder: Path) -> Path:
    """Write tiny models and data. Returns a config file that names them."""
    import transformers as hf
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    hf.logging.disable_progress_bar()
    alphabet = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 4, "vocab_size": len(alphabet), "num_labels": 1}
    config = hf.LlamaConfig(**shape, initializer_range=0.1, eos_token_id=0, pad_token_id=0)

    rng = random.Random(0)
    words = "the cat dog sat ran on a good bad red mat".split()
    with (folder / "rows.jsonl").open("w", encoding="utf-8") as file:
        for _ in range(15):
            texts = [" " + " ".join(rng.sample(words, rng.randint(1, 7))) for _ in range(3)]
            row = dict(zip(("prompt", "chosen", "rejected"), texts, strict=True))
            print(json.dumps(row), file=file)

    settings: dict[str, Any] = SETTINGS | {"torch_dtype": "float32", "device": "cpu"}
    settings |= {"train_file": str(file.name), "cache_dir": str(folder)}
    known = declared(flags)
    names = ["model_name_or_path", *(name for name in known if known[name][1].get("model"))]
    for seed, name in enumerate(names):
        torch.manual_seed(seed)
        kind = hf.LlamaForSequenceClassification if "reward" in name else hf.LlamaForCausalLM
        settings[name] = str(folder / name)
        kind(config).save_pretrained(settings[name])
        tokenizer.save_pretrained(settings[name])
    lines = [f"{name} = {json.dumps(x)}\n" for name, x in settings.items() if name in known]
    (folder / "tiny.toml").write_text("".join(lines), encoding="utf-8")
    return folder / "tiny.toml"


def as_rank(argv: list[str], environment: dict[str, str], log: Path, stop: bool) -> None:
    os.environ.update(environment)
    torch.set_num_threads(1)
    with log.open("w", encoding="utf-8") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if stop:  # as Ctrl-C would
        log_step = Run.log

        def log_and_stop(self: Run, metrics: dict[str, float]) -> None:
            log_step(self, metrics)
            if self.step == STOP_AFTER:
                signal.raise_signal(signal.SIGINT)

        Run.log = log_and_stop  # type: ignore[method-assign]
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")


def train(argv: list[str], output: Path, ranks: int = 1, stop: bool = False) -> str | None:
    """Run the script as torchrun would. Returns what went wrong, if anything did."""
    context: Any = multiprocessing.get_context("spawn" if sys.platform != "linux" else "forkserver")
    context.set_forkserver_preload(SLOW_IMPORTS)
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    argv, processes = [*argv, "--output_dir", str(output)], {}
    for rank in range(ranks):
        own = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
        log = output.with_suffix(f".{rank}.log")
        processes[log] = context.Process(target=as_rank, args=(argv, shared | own, log, stop))
        processes[log].start()
    deadline = time.monotonic() + TIMEOUT
    try:
        while time.monotonic() < deadline:
            codes = {log: process.exitcode for log, process in processes.items()}
            for log, code in codes.items():
                if code not in (None, 0, 128 + signal.SIGINT if stop else 0):
                    lines = log.read_text(encoding="utf-8").strip().splitlines()[-8:]
                    return "it failed:\n" + "\n".join(f"    | {line}" for line in lines)
            if None not in codes.values():
                return None
            time.sleep(0.05)
        return f"it had not ended after {TIMEOUT} seconds"
    finally:
        for process in processes.values():
            process.kill()
            process.join()  # Windows cannot delete files that it still has open


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    lines = (folder / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for line in lines]


def close(a: Any, b: Any) -> bool:
    numbers = isinstance(a, int | float) and isinstance(b, int | float)
    return math.isclose(a, b, rel_tol=1e-3, abs_tol=1e-4) if numbers else a == b


def difference(folder: Path, baseline: Path) -> str | None:
    """The first one beyond rounding, in the logged metrics or else in the final weights."""
    rows, wanted = read_metrics(folder), read_metrics(baseline)
    for row, want in zip(rows, wanted, strict=False):
        for name in want | row:
            a, b = row.get(name), want.get(name)
            if not close(a, b) and "time" not in re.split(r"[\W_]", name):
                return f"{name} at step {want['step']} is {a}, where one rank gave {b}"
    if len(rows) != len(wanted):
        return f"it logged {len(rows)} rows, where one rank logged {len(wanted)}"
    for path in baseline.glob("*.safetensors"):
        weights = load_file(folder / path.name)
        for name, x in load_file(path).items():  # a mean, as AdamW magnifies a few roundings
            if (weights[name] - x).float().abs().mean() > 0.01 * SETTINGS["learning_rate"]:
                return f"the final values of {name} differ"
    return None


def check(script: str, flags: list[str], folder: Path) -> bool:
    if not Path(script).is_file():
        raise UserError(f"there is no script {script}. Give the path of a Python file.")
    if any(word.startswith("--config") for word in flags):
        raise UserError("the check brings its own model and data. Give flags, not --config.")
    sys.path.insert(0, str(Path(script).resolve().parent))  # as `python SCRIPT.py` would
    flags_class = runpy.run_path(script).get("Args")
    if not (isinstance(flags_class, type) and issubclass(flags_class, TrainingFlags)):
        raise UserError(f"{script} has no training flags named Args. Start from a train_*.py.")
    argv = [script, "--config", str(make_inputs(flags_class, folder)), *flags]
    baseline = folder / "baseline"
    if fault := train(argv, baseline):
        raise UserError(f"the script does not run on one rank: {fault}")
    steps = [row for row in read_metrics(baseline) if "step_time" in row]
    for name in ("grad_norm", "env/reward_std"):
        if all(row.get(name) == 0 for row in steps):
            raise UserError(
                f"{name} is always 0, so there is no signal to compare. "
                "Give a loss or reward that varies on random text."
            )
    print("one rank: ran", flush=True)

    def compare(name: str, more: list[str], ranks: int = 1) -> str | None:
        return train(argv + more, folder / name, ranks) or difference(folder / name, baseline)

    faults = {"two ranks": compare("ranks", [], 2), "small micro-batches": compare("small", SMALL)}
    if not any(faults.values()):
        faults["both at once"] = compare("both", SMALL, 2)
    stopped = train(argv, folder / "resumed", stop=True)
    faults["stopped and resumed"] = stopped or compare("resumed", ["--resume"])
    is_random = any(faults.values()) and compare("again", [])
    for name, fault in faults.items():
        cause = RANDOM if is_random else CAUSES[name]
        print(f"{name}: DIFFERS: {fault}\n    likely cause: {cause}" if fault else f"{name}: same")
    return not any(faults.values())


def main(argv: list[str]) -> None:
    if not argv or argv[0] in ("-h", "--help"):
        print(__doc__)
        return
    try:
        with tempfile.TemporaryDirectory(prefix="rlhf-check-") as folder:
            same = check(argv[0], argv[1:], Path(folder))
    except UserError as error:
        sys.exit(f"error: {error}")
    sys.exit(0 if same else 1)
