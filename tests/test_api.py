"""The public names. Programs rely on them, so these lists may grow and never shrink.

`tests/fixtures/first-release/api.json` is what `describe` gave for version 0.1.0.
"""

import functools
import importlib
import inspect
import json
import re

import pytest

from tests.running import FIRST_RELEASE, ROOT

RELEASED = json.loads((FIRST_RELEASE / "api.json").read_bytes())
ADDED = {
    "rlhf.ddp": "Metrics gather micro_batches per_token prepare_for_ddp world_size",
    "rlhf.flags": "InferenceFlags",
    "rlhf.kl": "exact_kl",
    "rlhf.losses": "Stats",
    "rlhf.messages": "progress",
    "rlhf.model": "Backbone Critic FullOutput",
    "rlhf.pretrained": "load_critic load_frozen load_steering",
    "rlhf.probe": "find_transform",
    "rlhf.rollout": "kl_and_entropy",
    "rlhf.run": "PolicySampler Reward world_size Run.keep Run.count_skipped Run.timed "
    "Run.log_rollouts Run.lap",
    "rlhf.run.distributed": "gather micro_batches per_token prepare_for_ddp",
    "rlhf.run.metrics": "mean_of mean_over_tokens pass_at_k reward_summary sampler_gap "
    "standard_error",
    "rlhf.run.optimizer": "decay_groups sharded warmup_and_decay",
}
PUBLIC = {*RELEASED, *(f"{module}:{name}" for module in ADDED for name in ADDED[module].split())}


def find(path):
    module, name = path.split(":")
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def describe(thing):
    """A callable's parameters, as NAME or NAME=DEFAULT, with * before those that need a keyword."""
    if not callable(thing) or isinstance(thing, type) and issubclass(thing, Exception):
        return []
    return [
        "*" * (p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD))
        + p.name
        + ("" if p.default is p.empty else re.sub(" at 0x\\w+", "", f"={p.default!r}"))
        for p in inspect.signature(thing).parameters.values()
    ]


@pytest.mark.parametrize("module", sorted({path.split(":")[0] for path in RELEASED}))
def test_every_call_of_the_first_release_is_still_valid(module):
    for path, old in RELEASED.items():
        if path.startswith(f"{module}:"):
            old = old.replace("keep=33554432", "keep")  # a budget for speed, which may be retuned
            old, new = old.split("; ") if old else [], describe(find(path))
            names = [parameter.partition("=")[0] for parameter in new]
            for i, parameter in enumerate(old):  # it may gain a default, but not change one
                same = new if "=" in parameter else names
                assert parameter in (same if "*" in parameter else same[i : i + 1]), path
            added = [p for p in new if p not in old and p.partition("=")[0] not in old]
            assert all("=" in p or p == "*options" for p in added), path


def test_the_scripts_use_only_public_names_and_the_manual_lists_the_new_ones():
    assert all(find(path) is not None for path in PUBLIC)
    for path in [*ROOT.glob("*.py"), *ROOT.glob("examples/*.py")]:
        text = path.read_text(encoding="utf-8")
        for module, names in re.findall(r"^from (rlhf\S*) import (\([^)]*|.*)", text, re.MULTILINE):
            assert {f"{module}:{name}" for name in re.findall(r"\w+", names)} <= PUBLIC, path
    manual = (ROOT / "docs/library.md").read_text(encoding="utf-8").partition("## Public")[2]
    for path in PUBLIC:
        module, name = path.split(":")
        row = re.search(rf"^\| `{module}` \|.*", manual, re.MULTILINE)
        assert "." in name or f"`{name}`" in row[0], path


def test_the_librarys_example_learns(saved, capsys):
    manual = (ROOT / "docs/library.md").read_text(encoding="utf-8")
    program = re.search("```python(.*?)```", manual, re.DOTALL)[1]
    # A tiny model needs a higher learning rate.
    exec(program.replace('"distilbert/distilgpt2"', repr(saved())).replace("1e-4", "1e-2"), {})
    lengths = [float(line.split()[0]) for line in capsys.readouterr().out.splitlines()]
    assert lengths[-1] > 1.5 * lengths[0]
