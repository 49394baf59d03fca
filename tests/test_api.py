"""The public names, which are those that docs/library.md lists.

`tests/fixtures/api.json` is what `describe` gave for them, and their methods, in the last release.
"""

import functools
import importlib
import inspect
import json
import re

import pytest

from tests.running import ROOT

RELEASED = json.loads((ROOT / "tests/fixtures/api.json").read_bytes())
MANUAL = (ROOT / "docs/library.md").read_text(encoding="utf-8")
PUBLIC = {
    f"{module}:{name}"
    for module, names in re.findall(r"^\| `(rlhf\S+)` \|(.*)", MANUAL, re.MULTILINE)
    for name in re.findall(r"\w+", names)
}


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
def test_every_call_of_the_last_release_is_still_valid(module):
    for path, old in RELEASED.items():
        if path.startswith(f"{module}:"):
            old, new = old.split("; ") if old else [], describe(find(path))
            names = [parameter.partition("=")[0] for parameter in new]
            for i, parameter in enumerate(old):  # it may gain a default, but not change one
                same = new if "=" in parameter else names
                assert parameter in (same if "*" in parameter else same[i : i + 1]), path
            added = [p for p in new if p not in old and p.partition("=")[0] not in old]
            assert all("=" in p for p in added), path


def test_the_scripts_and_the_course_use_only_public_names():
    assert all(find(path) is not None for path in PUBLIC)
    assert {re.sub(r"(:\w+)\..*", r"\1", path) for path in RELEASED} <= PUBLIC
    for path in [*ROOT.glob("*.py"), *ROOT.glob("examples/*.py"), *ROOT.glob("course/*.py")]:
        text = path.read_text(encoding="utf-8")
        for module, names in re.findall(
            r"^from (rlhf\.\S*) import (\([^)]*|.*)", text, re.MULTILINE
        ):
            assert {f"{module}:{name}" for name in re.findall(r"\w+", names)} <= PUBLIC, path


def test_the_librarys_example_learns(saved, capsys):
    program = re.findall("```python(.*?)```", MANUAL, re.DOTALL)[1]
    # A tiny model needs a higher learning rate.
    exec(program.replace('"distilbert/distilgpt2"', repr(saved())).replace("1e-4", "1e-2"), {})
    lengths = [float(line.split()[0]) for line in capsys.readouterr().out.splitlines()]
    assert lengths[-1] > 1.5 * lengths[0]


def test_the_manuals_call_of_a_script(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = re.findall("```python(.*?)```", MANUAL, re.DOTALL)[0]
    exec(program.replace('"distilbert/distilgpt2"', repr(saved())), names := {})
    assert (names["folder"] / "config.json").exists()
