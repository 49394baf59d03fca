"""Memory: the formula of docs/gpu.md against measurement, and whether it creeps over time."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks import common, random_models

SMALL: dict[str, Any] = {"n_embd": 32, "n_layer": 2, "n_head": 4}


def check_formula(work: Path) -> None:
    """Two models that differ only in depth, so that what is left is the bytes for each weight."""
    flags: dict[str, Any] = {
        "train_file": random_models.save_pairs(work / "pairs.jsonl", 8, 8),
        "max_steps": 3,
    }
    flags |= {"num_eval_prompts": 0, "device": "cpu"}
    width, depths = 1024, (2, 10)
    folders = [
        random_models.save_model(work / f"deep-{n}", "gpt2", n_embd=width, n_head=8, n_layer=n)
        for n in depths
    ]
    weights, rows = 12 * width**2 * (depths[1] - depths[0]), []
    cases: dict[str, tuple[int, float, dict[str, Any]]] = {
        "every weight trains": (1, 16, {}),
        "two ranks": (2, 16, {}),
        "two ranks, sharded": (2, 12, {"shard_optimizer": True}),
    }
    for name, (ranks, formula, more) in cases.items():
        peaks = []
        for folder in folders:
            where = {
                "model_name": folder,
                "output_dir": work / "memory",
                "overwrite_output_dir": True,
            }
            launcher = [
                sys.executable,
                "-m",
                "torch.distributed.run",
                "--standalone",
                "--nproc_per_node",
                ranks,
            ]
            words = common.words(gradient_checkpointing=True, **where, **flags, **more)
            peaks.append(common.execute([*launcher, "train_sft.py", *words])[1])
        rows.append([name, formula, (peaks[1] - peaks[0]) * 1e9 / weights])
    common.table(["case", "formula, bytes a weight", "measured"], rows)


def check_creep(work: Path, steps: int) -> None:
    flags: dict[str, Any] = {
        "model_name": random_models.save_model(work / "small", "gpt2", **SMALL)
    }
    flags |= {
        "train_file": random_models.save_pairs(work / "pairs.jsonl", 500, 16),
        "batch_size": 4,
    }
    flags |= {"max_steps": steps, "max_new_tokens": 8, "eval_steps": 100, "save_steps": 100}
    flags |= {
        "save_total_limit": 1,
        "reward_fn": f"{random_models.__file__}:reward",
        "device": "cpu",
    }
    marks, rows = [steps // 10, steps // 2, steps * 19 // 20], []
    for script, more in (("ppo", ["--mini_batch_size", "4", "--ppo_epochs", "2"]), ("ilql", [])):
        log = work / f"creep-{script}/metrics.jsonl"
        log.unlink(missing_ok=True)
        command = [sys.executable, f"train_{script}.py", *more, "--overwrite_output_dir"]
        command += common.words(output_dir=log.parent, **common.FULL_WORK[script] | flags)
        process = subprocess.Popen(
            command, cwd=common.ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        sizes = []
        for mark in marks:
            while not log.exists() or log.read_bytes().count(b"step_time") < mark:
                if process.poll() is not None:
                    sys.exit(f"{' '.join(command)} ended early")
                time.sleep(0.1)
            pages = int(Path(f"/proc/{process.pid}/statm").read_text(encoding="utf-8").split()[1])
            sizes.append(round(pages * os.sysconf("SC_PAGE_SIZE") / 1e6))
        process.wait()
        rows.append([script, *sizes])
    common.table(["resident MB", *(f"step {mark}" for mark in marks)], rows)


if __name__ == "__main__":
    folder = common.options(__doc__).parse_args().work
    check_formula(folder)
    check_creep(folder, steps=2000)
