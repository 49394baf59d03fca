"""One check for whoever has a GPU, with random weights and no download. Prints a table to report.

It runs the CUDA tests, the fused benchmark, and a few steps and a resume of each script.
"""

import argparse
import contextlib
import io
import shutil
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from benchmarks import common, fused, random_models
from rlhf.flags import parse

CUDA = torch.cuda.is_available()
TOLERANCE = 0.05  # in bf16


def run(script: str, output: Path, **flags: Any) -> list[dict[str, Any]]:
    module = import_module(f"train_{script}")
    with contextlib.redirect_stdout(io.StringIO()):
        module.main(parse(module.Args, common.words(output_dir=output, **flags)))
    return common.read_steps(output)


def verdict(got: dict[str, float], want: dict[str, float]) -> str:
    """The larger gap of the loss and the gradient's norm, which a wrong backward would move."""
    floors = {"loss": 1, "grad_norm": 1e-6}  # a loss may lie near 0
    gaps = [abs(got[k] - want[k]) / max(abs(want[k]), floors[k]) for k in floors if k in want]
    return f"{'ok' if all(gap <= TOLERANCE for gap in gaps) else 'FAILED'} ({max(gaps):.1e})"


def check_script(script: str, work: Path, tiny: bool) -> list[Any]:
    flags: dict[str, Any] = {
        "model_name": work / "model",
        "train_file": work / "pairs.jsonl",
        "max_steps": 6,
    }
    flags |= {
        "batch_size": 4 if tiny else 32,
        "validation_split_percentage": 0,
        "torch_dtype": "bfloat16",
    }
    if script != "reward":
        flags |= {
            "max_new_tokens": 4 if tiny else 32,
            "reward_fn": f"{random_models.__file__}:reward",
        }
    if script == "ppo":
        flags |= {"mini_batch_size": 2 if tiny else 16, "num_eval_prompts": 4}
    if CUDA:
        torch.cuda.reset_peak_memory_stats()
    rows = run(script, work / "run", save_steps=4, **flags)
    peak = fused.peak_bytes() / 1e9
    shutil.rmtree(work / "run/checkpoint-6")
    resumed = run(script, work / "run", resume=True, save_steps=0, **flags)
    plain = run(
        script, work / "plain", fused_logprobs=False, **flags | {"max_steps": 1, "save_steps": 0}
    )
    for name in ("run", "plain"):
        shutil.rmtree(work / name)
    speed = sum(row["tokens"] for row in rows[2:]) / sum(row["step_time"] for row in rows[2:])
    # Step 6 follows an update from the restored optimizer. The first four must not have run again.
    again = verdict(resumed[5], rows[5]) if resumed[:4] == rows[:4] else "FAILED (started afresh)"
    fused_head = "" if script == "reward" else verdict(rows[0], plain[0])
    return [f"train_{script}.py", fused_head, again, round(speed), peak]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a size that a CPU runs in seconds")
    tiny = parser.parse_args().tiny
    if not (CUDA or tiny):
        sys.exit("There is no GPU here. Add --tiny to try the check itself on the CPU.")
    tests = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "tests/test_cuda.py"],
        cwd=common.ROOT,
        capture_output=True,
        text=True,
    )
    summary = tests.stdout.strip().splitlines()[-1]
    rows: list[list[Any]] = [
        ["CUDA tests", f"{'FAILED' if tests.returncode else 'ok'} ({summary})", "", "", ""]
    ]
    if tests.returncode:
        print(tests.stdout[-6000:], file=sys.stderr)

    names = ["ours", "plain"] if tiny else [*fused.OURS, "plain", "compiled"]
    sizes = ([16], [500], 16) if tiny else ([8192], [50_000, 128_000], 2048)
    cases = fused.compare(names, *sizes, tuned=False)
    plain = {case[0]: case[-1] for case in cases if case[2] == "plain"}
    for vocabulary, tokens, name, seconds, peak, loss in cases:
        rows.append(
            [
                f"head of {vocabulary}: {name}",
                verdict({"loss": loss}, {"loss": plain[vocabulary]}),
                "",
                round(tokens / seconds),
                peak,
            ]
        )

    width, depth, vocabulary, length = (32, 2, 100, 8) if tiny else (768, 8, 32_000, 256)
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": depth}
        shape |= {
            "num_attention_heads": 8 - 4 * tiny,
            "num_key_value_heads": 2,
            "vocab_size": vocabulary,
        }
        random_models.save_model(work / "model", "llama", **shape)  # type: ignore[arg-type]
        random_models.save_pairs(work / "pairs.jsonl", 256, length)
        rows += [
            check_script(script, work, tiny) for script in ("sft", "orpo", "reward", "ilql", "ppo")
        ]

    print(f"\n{torch.cuda.get_device_name() if CUDA else 'CPU'}, torch {torch.__version__}")
    common.table(
        ["check", "against plain logits", "resumed", "scored tokens a second", "peak GB"], rows
    )
    sys.exit("FAILED" in str(rows))


if __name__ == "__main__":
    main()
