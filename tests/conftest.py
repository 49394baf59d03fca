import functools
import itertools
import os
import tempfile

import pytest
import torch

# Before transformers or Triton is imported: no download, no cache of the user's, no GPU needed.
HOME = tempfile.TemporaryDirectory(prefix="plain-rlhf-tests-")
os.environ.update(HF_HOME=HOME.name, HF_HUB_OFFLINE="1", WANDB_MODE="offline", OMP_NUM_THREADS="1")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
torch.set_num_threads(1)

from tests import running, tiny  # noqa: E402


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """family → the folder of a tiny model with its tokenizer."""

    @functools.cache
    def folder(family="gpt2", labels=None, **overrides):
        return tiny.save(tmp_path_factory.mktemp(family), family, labels, **overrides)

    return folder


@pytest.fixture(scope="session")
def pairs_file(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("data") / "pairs.jsonl", tiny.pairs())


@pytest.fixture
def argv(saved, pairs_file):
    def make(script, output, model=None, data=None, **flags):
        return running.command(script, model or saved(), data or pairs_file, output, **flags)

    return make


@pytest.fixture
def train(argv, tmp_path):
    """Run a script to its end, here or on `ranks` forked ranks, and return its output folder."""
    numbers = itertools.count()

    def run(script, output=None, ranks=0, patch=None, **flags):
        number = next(numbers)
        output = output or tmp_path / f"run-{number}"
        words = argv(script, output, **flags)
        if ranks:
            running.Ranks(script, words, ranks, tmp_path / f"log-{number}", patch).succeed()
        else:
            running.call(script, words)
        return output

    return run
