"""The hub is asked about a model once, and the cache serves when it is away."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub as hub
import pytest
import transformers as hf
from safetensors.torch import load_file
from transformers.models.auto import tokenization_auto

from rlhf.flags.groups import ModelFlags
from rlhf.messages import UserError
from rlhf.pretrained import files, load_policy
from rlhf.pretrained.source import Source
from tests import tiny


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """Stands in for the hub, with this folder as org/model. Setting `error` makes it fail."""
    state = SimpleNamespace(folder=None, error=None, asked=0, downloaded=[])
    cache, commit = tmp_path / "cache/models--org--model", "a" * 40

    def model_info(name, **_):
        state.asked += 1
        if state.error:
            raise state.error
        names = [path.name for path in Path(state.folder).iterdir()]
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in names])

    def snapshot_download(name, allow_patterns, **_):
        for folder in (snapshot := cache / "snapshots" / commit, cache / "refs"):
            folder.mkdir(parents=True, exist_ok=True)
        (cache / "refs/main").write_text(commit, encoding="utf-8")
        for file in allow_patterns:
            shutil.copy(Path(state.folder, file), snapshot)
        state.downloaded += allow_patterns
        return snapshot

    monkeypatch.setattr(hub, "model_info", model_info)
    monkeypatch.setattr(hub, "snapshot_download", snapshot_download)
    state.args = ModelFlags(model_name_or_path="org/model", cache_dir=str(cache.parent))
    state.snapshot = cache / "snapshots" / commit
    return state


def test_a_run_asks_once_and_downloads_one_form_of_weights(
    repository, saved, train, tmp_path, capsys
):
    repository.folder = shutil.copytree(saved(), tmp_path / "model")
    for name in ("pytorch_model.bin", "consolidated.safetensors", "LICENSE"):
        (repository.folder / name).write_bytes(b"x")
    flags = {"model": "org/model", "cache_dir": repository.args.cache_dir}
    with pytest.raises(SystemExit):
        train("sft", preview=1, **flags)
    assert "LICENSE" in repository.downloaded and "model.safetensors" not in repository.downloaded
    assert (train("sft", **flags) / "LICENSE").exists() and repository.asked == 1
    assert not {"pytorch_model.bin", "consolidated.safetensors"} & set(repository.downloaded)
    assert "hub" not in capsys.readouterr().err.replace(str(tmp_path), "")


def test_shards_are_downloaded_by_their_index(repository, saved, tmp_path):
    repository.folder = folder = shutil.copytree(saved(), tmp_path / "model")
    keys = load_file((folder / "model.safetensors").rename(folder / "layers-0.safetensors"))
    index = {"metadata": {}, "weight_map": dict.fromkeys(keys, "layers-0.safetensors")}
    files.write_json(folder / "model.safetensors.index.json", index)
    assert load_policy(repository.args, tiny.tokenizer()).loaded.tensors().keys() == keys.keys()


def test_the_cache_serves_when_the_hub_is_away(repository, train):
    repository.folder, repository.error = train("ppo", max_steps=1), ConnectionError("no route")
    with pytest.raises(UserError, match="no route.*connection"):
        Source.of(repository.args)
    error, repository.error = repository.error, None
    load_policy(repository.args, tiny.tokenizer())

    files.resolve.cache_clear()
    repository.error, repository.asked = error, 0
    source = Source.of(repository.args)
    assert load_policy(repository.args, source.tokenizer()).vocab_size == len(tiny.tokenizer())
    assert source.file(files.HEADS) and repository.asked == 1
    (repository.snapshot / files.HEADS).unlink()
    with pytest.raises(UserError, match="heads of org/model are not in the cache"):
        source.file(files.HEADS)


def test_a_tokenizer_that_transformers_chooses_by_name_also_serves_the_result(
    repository, saved, train, tmp_path, monkeypatch
):
    repository.folder = folder = shutil.copytree(saved("llama"), tmp_path / "model")
    config = files.read_json(folder / "tokenizer_config.json") | {
        "tokenizer_class": "BertTokenizer"
    }
    files.write_json(folder / "tokenizer_config.json", config)
    monkeypatch.setattr(tokenization_auto, "MODEL_IDS_TO_TOKENIZERS_BACKEND", ["org/*"])
    want = tiny.tokenizer().encode("The cat")
    assert type(hf.AutoTokenizer.from_pretrained(folder)) is hf.BertTokenizer
    assert Source.of(repository.args).tokenizer().encode("The cat") == want
    result = train("sft", model="org/model", cache_dir=repository.args.cache_dir)
    assert hf.AutoTokenizer.from_pretrained(result).encode("The cat") == want
