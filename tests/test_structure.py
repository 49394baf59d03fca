"""The boundary round the core, and the other rules that keep the code readable."""

import ast
import graphlib
import os
import re
import shutil
import subprocess
import sys
import tomllib

from tests.running import ROOT

LAYERS = """core checkers messages compat fast flags pretrained data run
    check compare merge report""".split()
CORE = list(ROOT.glob("rlhf/*.py"))


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def imports_of(path):
    """Also those inside functions."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if (ROOT / f"{name.replace('.', '/')}.py").exists() else node.module
            assert "Trainer" not in {alias.name for alias in node.names}


def layer(module):
    part = [*module.split("."), ""][1]
    return LAYERS.index(part) if part in LAYERS else 0


def test_the_core_imports_torch_numpy_and_itself():
    core = set(map(module_name, CORE))
    for path in CORE:
        allowed = {*sys.stdlib_module_names, "torch", "numpy"}
        allowed |= {"triton"} if path.name == "kernels.py" else set()
        assert all(m in core or m.split(".")[0] in allowed for m in imports_of(path)), path


def test_the_cores_readme_names_every_file_and_package():
    text = (ROOT / "rlhf/README.md").read_text(encoding="utf-8")
    core, _, rest = text.partition("## Outside the core")
    listed = re.findall(r"^\| \[`(\w+\.py)`\]", core, re.MULTILINE)
    assert sorted(listed) == sorted(path.name for path in CORE if path.name != "__init__.py")
    packages = [f"{path.parent.name}/" for path in ROOT.glob("rlhf/*/__init__.py")]
    assert all(f"`{name}`" in rest for name in packages)


def test_the_minimal_examples_train_on_two_ranks_with_nothing_but_the_core(saved, tmp_path):
    (tmp_path / "rlhf").mkdir()
    for path in CORE:
        shutil.copy(path, tmp_path / "rlhf")
    # -S skips the .pth files, one of which would find the rest of the package in the checkout.
    libraries = [path for path in sys.path if path.endswith("site-packages")]
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": os.pathsep.join(libraries)}}
    python = [sys.executable, "-S"]
    assert subprocess.run([*python, "-c", "import rlhf.messages"], **options).returncode

    def curve(name, metric, learning_rate):
        text = (ROOT / f"examples/{name}.py").read_text(encoding="utf-8")
        # A tiny random model needs larger steps than a real one.
        (tmp_path / f"{name}.py").write_text(text.replace("1e-4", learning_rate), encoding="utf-8")
        torchrun = "-m torch.distributed.run --standalone --nproc_per_node 2 --no-python".split()
        command = [sys.executable, *torchrun, *python, f"{name}.py", saved("llama"), name]
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert done.returncode == 0 and (tmp_path / name / "config.json").exists(), done.stderr
        return [float(x) for x in re.findall(rf"step \d+: {metric} ([\d.]+)", done.stdout)]

    losses = curve("minimal_sft", "loss", "1e-2")
    assert losses[-1] < losses[0] / 2
    rewards = curve("minimal_ppo", "reward", "1e-2")
    assert sum(rewards[-3:]) / 3 > sum(rewards[:3]) / 3 + 2


def test_imports_go_one_way_and_never_to_a_peer_or_a_script():
    graph = {}
    for path in [*ROOT.glob("*.py"), *ROOT.glob("rlhf/**/*.py")]:
        name, imported = module_name(path), set(imports_of(path))
        packages = {module.split(".")[0] for module in imported}
        assert not packages & {"trl", "peft", "accelerate", "tests"}
        assert not any(package.startswith("train_") for package in packages)
        graph[name] = {module for module in imported if module.startswith("rlhf")}
        if name.startswith("rlhf"):
            assert all(layer(module) <= layer(name) for module in graph[name]), name
    graphlib.TopologicalSorter(graph).prepare()  # raises on a circle


def test_help_waits_for_no_slow_import():
    slow = "{'transformers', 'datasets', 'torch._dynamo'}"
    code = f"import sys, train_ppo; print({slow} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"


def test_an_install_has_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    found = {module_name(path) for path in ROOT.glob("rlhf/**/__init__.py")}
    assert set(listed["tool"]["setuptools"]["packages"]) == found | {
        "rlhf.demo",
        "rlhf.examples",
        "rlhf.recipes",
    }
