"""Running the scripts: in this process, or as ranks forked from one that has done the imports."""

import importlib.util
import json
import multiprocessing
import os
import re
import runpy
import socket
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file

from rlhf.flags import parse

ROOT = Path(__file__).parent.parent
SCRIPTS = ["sft", "orpo", "reward", "ilql", "ppo"]
REWARD_FN = f"{ROOT / 'tests/tiny.py'}:reward"
FORK = multiprocessing.get_context("forkserver")
FORK.set_forkserver_preload(
    ["train_ppo", "tests.tiny", "torch._dynamo", "torch.distributed.optim"]
    + [f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "llama")]
)


# Settings under which every part of a script is at work. tests/scripts/test_defaults.py drops them.
ROLLOUTS = {"use_peft": False, "temperature": 1, "mini_batch_size": 2, "ppo_epochs": 2}
ROLLOUTS |= {"max_step_kl": 0, "missing_eos_penalty": 0}
PPO = ROLLOUTS | {"group_size": 1, "lam": 0.95, "init_kl_coef": 0.2, "adap_kl_ctrl": True}
GRPO = ROLLOUTS | {"group_size": 4, "beta": 0.04}
ILQL = {"alpha": 0.3, "cql_scale": 0.1, "two_qs": True, "lam": 0, "gamma": 0.99, "tau": 0.6}
ILQL |= {"freeze_model": False, "shared_q_head": False, "head_width": 0}
ILQL |= {"decode_beta": [1, 4], "top_k": 20}
AT_WORK = {
    "ppo": PPO | {"vf_coef": 0.1},
    "ppo_critic": PPO,
    "grpo": GRPO,
    "tool": GRPO,
    "ilql": ILQL,
}


def command(script, model, data, output, /, defaults=False, **flags):
    """A quick run's command line. A flag given as None is left out."""
    script = kind_of(script)
    settings = {"model_name_or_path": model, "train_file": data, "output_dir": output}
    settings |= {"torch_dtype": "float32", "device": "cpu", "max_steps": 3, "batch_size": 4}
    settings |= {"learning_rate": 1e-3, "validation_split_percentage": 20}
    if script != "reward":
        settings |= {"max_new_tokens": 6, "num_eval_prompts": 3}
    if script in ("ppo", "grpo", "ppo_critic", "tool"):
        settings |= {} if "reward_model_name_or_path" in flags else {"reward_fn": REWARD_FN}
    if not defaults:  # at a constant rate, a run can be made longer and stay the same
        settings |= {"lr_scheduler_type": "constant"} | AT_WORK.get(script, {})
    words = []
    for name, value in (settings | flags).items():
        values = value if isinstance(value, list) else [value]
        words += [f"--{name}", *map(str, values)] if value is not None else []
    return words


def module_of(script):
    """A script is named as "sft", or is the path of a copy."""
    if isinstance(script, Path):
        return import_file(script)
    module = "sample" if script == "sample" else f"train_{script}"
    return importlib.import_module(
        module if (ROOT / f"{module}.py").exists() else f"examples.{module}"
    )


def import_file(path):
    spec = importlib.util.spec_from_file_location(f"copy_of_{path.stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(path.read_text(encoding="utf-8"), path, "exec"), vars(module))
    return module


def kind_of(script):
    return script.stem.removeprefix("train_") if isinstance(script, Path) else script


def edited(script, folder, *edits):
    """A copy of a script, with each (old, new) replaced."""
    path = script if isinstance(script, Path) else Path(module_of(script).__file__)
    text = path.read_text(encoding="utf-8")
    for old, new in edits:
        assert old in text, old
        text = text.replace(old, new)
    copy = Path(tempfile.mkdtemp(dir=folder), path.name)
    copy.write_text(text, encoding="utf-8")
    return copy


def manual_edits(heading):
    """The diff under this heading of docs/extending.md, as an (old, new) for each hunk."""
    manual = (ROOT / "docs/extending.md").read_text(encoding="utf-8")
    diff = re.search(rf"# {heading}.*?```diff\n(.*?)```", manual, re.DOTALL)[1]
    return [
        ["".join(x[1:] + "\n" for x in hunk.splitlines() if x[0] in f"{sign} ") for sign in "-+"]
        for hunk in diff.split("\n\n")
    ]


def call(script, argv):
    module = module_of(script)
    return module.main(parse(module.Args, [str(word) for word in argv], demo=kind_of(script)))


def as_rank(script, argv, environment, log, patch):
    os.environ.update(environment)
    torch.set_num_threads(1)
    with open(log, "a", encoding="utf-8") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if patch:
        patch()
    sys.argv = [str(script if isinstance(script, Path) else module_of(script).__file__), *argv]
    runpy.run_path(sys.argv[0], run_name="__main__")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Ranks:
    """A script on `count` ranks, with the environment that torchrun gives. `patch` runs in each."""

    def __init__(self, script, argv, count, log, patch=None):
        shared = dict(os.environ, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
        self.log, self.processes = Path(log), []
        for rank in range(count):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(count)}
            process = FORK.Process(target=as_rank, args=(script, argv, shared | own, log, patch))
            process.start()
            self.processes.append(process)

    def alive(self):
        return any(process.is_alive() for process in self.processes)

    def kill(self):
        for process in self.processes:
            process.kill()
        return self.wait()

    def wait(self, seconds=120):
        for process in self.processes:
            process.join(seconds)
        if self.alive():
            self.kill()
            raise TimeoutError(self.output)
        return [process.exitcode for process in self.processes]

    def succeed(self):
        assert set(self.wait()) == {0}, self.output
        return self

    @property
    def output(self):
        return self.log.read_text(encoding="utf-8")


def read_log(folder, name="metrics"):
    with (Path(folder) / f"{name}.jsonl").open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def steps(folder):
    return [row for row in read_log(folder) if "step_time" in row]


def timeless(folder):
    return [{k: x for k, x in row.items() if "time" not in k} for row in read_log(folder)]


def weights(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    assert files
    return {f"{path.name}/{key}": x for path in files for key, x in load_file(path).items()}


def rollouts(folder):
    return read_log(folder, "rollouts") if Path(folder, "rollouts.jsonl").exists() else None


def assert_identical(folder, other):
    """The same weights and logs, to the last bit."""
    torch.testing.assert_close(weights(folder), weights(other), rtol=0, atol=0)
    assert timeless(folder) == timeless(other)
    assert read_log(folder, "samples") == read_log(other, "samples")
    assert rollouts(folder) == rollouts(other)
