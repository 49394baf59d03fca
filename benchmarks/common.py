"""What the benchmarks share: options, measured processes and tables."""

import argparse
import gc
import io
import json
import os
import statistics
import subprocess
import sys
import time
import tomllib
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from rlhf.data import sources
from rlhf.data.columns import Columns
from rlhf.flags import parse
from rlhf.flags.groups import ModelFlags
from rlhf.pretrained.load import choose_dtype

ROOT = Path(__file__).parent.parent
SMOL, DISTILGPT2 = "HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
JUDGED = {"reward_model_name_or_path": JUDGE, "reward_label": "POSITIVE", "reward_input": "text"}
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The faster type here. Where bf16 is emulated, a race in it would only time the emulation.
DTYPE = str(choose_dtype(ModelFlags(), DEVICE)).removeprefix("torch.")
RSS_UNIT = 1 if sys.platform == "darwin" else 1024
TUNED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "100000000000"}
DATA = {
    "alpaca": "tatsu-lab/alpaca",
    "chats": "HuggingFaceH4/no_robots",
    "hh": "Anthropic/hh-rlhf",
    "imdb": "stanfordnlp/imdb",
}


def options(doc: str | None, *data: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc)
    for name in data:
        parser.add_argument(
            f"--{name}", default=DATA[name], help=f"a file, or by default {DATA[name]}"
        )
    parser.add_argument(
        "--work", type=Path, default=ROOT / "outputs/benchmarks", help="for the runs"
    )
    return parser


def published(recipe: str, names: str) -> dict[str, Any]:
    """Some settings of a published recipe, which are those of the peer that it comes from."""
    settings = tomllib.loads((ROOT / f"recipes/{recipe}.toml").read_text(encoding="utf-8"))
    return {name: settings[name] for name in names.split()}


TRL_PPO = {"use_peft": False} | published(
    "ppo_sharegpt",
    "temperature group_size lr_scheduler_type lam cliprange_value vf_coef init_kl_coef "
    "adap_kl_ctrl kl_horizon max_step_kl standardize_rewards",
)
TRLX_ILQL = published(
    "ilql_hh",
    "lr_scheduler_type adam_beta2 tau gamma cql_scale alpha two_qs freeze_model lam shared_q_head "
    "head_width",
)
# With these, a script does all the work that it can: every weight trains, and every head.
FULL_WORK = {"ppo": TRL_PPO, "ilql": TRLX_ILQL}


def read_rows(name: str) -> list[dict[str, Any]]:
    known = Columns({}).is_known
    is_file = Path(name).is_file()
    rows = (
        sources.from_files(name, known)
        if is_file
        else sources.from_dataset(name, None, None, known)[0]
    )
    return [row for _, row in rows.read()]


def write_rows(path: Path, rows: list[dict[str, Any]]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def read_log(folder: Path, name: str = "metrics") -> list[dict[str, Any]]:
    with (folder / f"{name}.jsonl").open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def read_steps(folder: Path) -> list[dict[str, Any]]:
    return [row for row in read_log(folder) if "step_time" in row]


def largest_gap(
    ours: list[dict[str, Any]], theirs: list[dict[str, Any]], key: str, at_most: float
) -> float:
    """Between two logs, relative to the peer's value. Ends the benchmark if they disagree."""
    gaps = []
    for a, b in zip(ours, theirs, strict=True):
        gaps.append(abs(a[key] / b[key] - 1))
        if not gaps[-1] <= at_most:
            sys.exit(f"at step {a['step']}, our {key} is {a[key]} and the peer's {b[key]}")
    return max(gaps)


def words(**flags: Any) -> list[str]:
    lists = {name: value if isinstance(value, list) else [value] for name, value in flags.items()}
    return [str(word) for name, values in lists.items() for word in (f"--{name}", *values)]


def execute(command: list[Any], environment: dict[str, str] | None = None) -> tuple[str, float]:
    """Run a process to its end. Returns what it printed, and its peak memory in GB."""
    plain = {name: value for name, value in os.environ.items() if name not in TUNED}
    # A process starts with its parent's peak, so a small one stands between.
    measure = (
        "import resource, subprocess, sys; code = subprocess.call(sys.argv[1:]); "
        "print(); print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss); sys.exit(code)"
    )
    done = subprocess.run(
        [sys.executable, "-c", measure, *map(str, command)],
        env=plain | (environment or {}),
        cwd=ROOT,
        capture_output=True,
        encoding="utf-8",
    )
    if done.returncode:
        sys.exit(
            f"{' '.join(map(str, command))} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}"
        )
    output, _, peak = done.stdout.rstrip().rpartition("\n")
    return output.strip(), int(peak) * RSS_UNIT / 1e9


def train(
    script: str, output: Path, environment: dict[str, str] | None = None, /, **flags: Any
) -> float:
    """Run one of our scripts, such as train_sft. Returns its peak memory in GB."""
    flags |= {"output_dir": output, "overwrite_output_dir": True}
    return execute([sys.executable, "-m", script, *words(**flags)], environment)[1]


def train_once(script: str, folder: Path, **flags: Any) -> Path:
    """A run that has finished is kept, as each takes minutes. It samples no evaluation."""
    if not (folder / "README.md").exists():  # the last thing that a run writes
        flags |= {} if script == "train_reward" else {"num_eval_prompts": 0}
        train(script, folder, **flags)
    return folder


def train_here(name: str, output: Path, **flags: Any) -> list[dict[str, Any]]:
    """Run a script, such as sft, quietly and in this process. Returns the log of its steps."""
    module = import_module(name if "." in name else f"train_{name}")
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        module.main(parse(module.Args, words(output_dir=output, **flags)))
    return read_steps(output)


def race(
    contenders: dict[Any, Callable[[], Any]], repeats: int, warm_up: bool = True
) -> dict[Any, float]:
    """The median seconds of each, taking turns."""
    times: dict[Any, list[float]] = {name: [] for name in contenders}
    for _ in range(warm_up + repeats):
        for name, contender in contenders.items():
            start = time.perf_counter()
            contender()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[warm_up:]) for name, seconds in times.items()}


def matmul_rate(dtype: str, size: int = 2048, device: Any = "cpu") -> float:
    """FLOP/s of one large matrix product."""
    x = torch.randn(size, size, dtype=getattr(torch, dtype), device=device)
    return 2 * size**3 / race({"rate": lambda: x @ x}, repeats=20)["rate"]


class PeakMemory:
    """How far memory has risen since this was made. On a CPU, only beyond the earlier peak."""

    def __init__(self) -> None:
        self.start = 0
        if DEVICE.type == "cuda":
            gc.collect()
            torch.cuda.reset_peak_memory_stats()
        self.start = self.bytes()

    def bytes(self) -> int:
        if DEVICE.type == "cuda":
            return torch.cuda.max_memory_allocated() - self.start
        import resource  # Windows has none

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT - self.start


def row(cells: list[Any]) -> None:
    texts = (f"{x:.2f}" if isinstance(x, float) else str(x) for x in cells)
    print("|", " | ".join(texts), "|", flush=True)


def table(header: list[str], rows: list[list[Any]]) -> None:
    for cells in [header, ["---"] * len(header), *rows]:
        row(cells)


def figure(columns: int) -> tuple[Any, Any]:
    import matplotlib.pyplot as plt

    plt.rcParams.update(
        {"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False}
    )
    return plt.subplots(
        1, columns, figsize=(max(3.7 * columns, 5), 3.2), layout="constrained", dpi=110
    )
