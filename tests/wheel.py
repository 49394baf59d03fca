"""Check that a wheel, and an install from git, each work outside the checkout.

python -m tests.wheel
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests import running, tiny


def python(*words, **options):
    done = subprocess.run(
        [sys.executable, *map(str, words)], capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def main():
    with tempfile.TemporaryDirectory() as temporary:
        away = Path(temporary)
        python("-m", "build", "--outdir", away, running.ROOT)  # by way of a source archive
        [wheel], model = away.glob("*.whl"), tiny.save(away / "model")
        demo = ["--config", "demo", "--model_name", model, "--max_steps", 1, "--cache_dir", away]
        demo += ["--reward_fn", running.REWARD_FN, "--batch_size", 16, "--device", "cpu"]
        recipe = ["--config", "grpo_word_problems", "--model_name", model, "--max_steps", 1]
        recipe += ["--cache_dir", away, "--num_eval_prompts", 2, "--device", "cpu"]
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node", 2]
        for name, source, launcher in (
            ("wheel", wheel, torchrun),
            ("git", f"git+{running.ROOT.as_uri()}", []),
        ):
            python("-m", "pip", "install", "--no-deps", "--target", away / name, source)
            outside = {"cwd": away, "env": os.environ | {"PYTHONPATH": str(away / name)}}
            modules = ["rlhf.run", "sample", *(f"train_{script}" for script in running.SCRIPTS)]
            modules += [
                f"rlhf.examples.{path.stem}" for path in running.ROOT.glob("examples/train*")
            ]
            places = (
                f"import {', '.join(modules)}; print({', '.join(f'{m}.__file__' for m in modules)})"
            )
            assert python("-c", places, **outside).count(str(away / name)) == len(modules)
            python(*launcher, "-m", "train_ppo", *demo, "--output_dir", f"{name}-run", **outside)
            assert len(running.steps(away / f"{name}-run")) == 1
            python("-m", "rlhf.report", f"{name}-run", "--output_file", f"{name}.html", **outside)
            python(
                *launcher,
                "-m",
                "rlhf.examples.train_grpo",
                *recipe,
                "--output_dir",
                f"{name}-grpo",
                **outside,
            )
            assert len(running.steps(away / f"{name}-grpo")) == 1
            assert not (away / name / "examples").exists()
            print(f"{name}: ok")


if __name__ == "__main__":
    main()
