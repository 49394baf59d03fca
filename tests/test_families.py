"""The quick part of `tests/families.py`, and what unusual families need beyond it."""

import functools
import json
import math
import shutil

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from rlhf.messages import UserError
from rlhf.pretrained import adapters, load_frozen, load_policy, new_reward_model
from rlhf.pretrained.save import save_model
from rlhf.run.saving.folder import Folder
from tests import families, running, tiny
from tests.families import EXAMPLES, flags, logprobs_of, plain, same

QUICK = {
    "phi3": "logprobs sampler",  # LongRoPE
    "phimoe": "logprobs lora",  # a router that subclasses Linear
    "llama4": "logprobs sampler lora export",  # no `base_model`; scales queries by their column
    "falcon_mamba": "logprobs",  # a norm without weights
    "mamba": "lora",
    "mamba2": "lora",
    "jamba": "lora",
    "nemotron_h": "lora",
    "falcon_h1": "lora",
    "deepseek_v32": "logprobs lora",  # sparse attention; reads the type of a layer's weight
    "mistral3": "logprobs sampler lora export",  # not a causal model to transformers
    "gemma3": "reward export",
    "gemma4": "logprobs sampler",  # its config has no one size of head
    "git": "lora",  # its vision encoder is larger than its language model
    "qwen3_5": "export",  # loads without its vision encoder
}


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    @functools.cache
    def folder(family):
        if family not in families.FAMILIES:
            pytest.skip(f"transformers {hf.__version__} has no {family}")
        return families.save_tiny(family, tmp_path_factory.mktemp(family))

    return folder


@pytest.mark.parametrize("family, check", [(f, c) for f in QUICK for c in QUICK[f].split()])
def test_a_family_agrees_with_transformers(tiny_model, tmp_path, family, check):
    if check == "lora":
        pytest.importorskip("peft")
    assert families.CHECKS[check](tiny_model(family), tmp_path)


def test_doge_keeps_its_own_mask(tiny_model, tmp_path):
    folder = tiny_model("doge")
    first = [families.logits_of(plain(folder), [2, token])[0] for token in (3, 4)]
    if torch.allclose(*first, atol=1e-5):
        assert families.check_logprobs(folder, tmp_path) == "padded"
    else:  # in transformers 5.17 the model itself is not causal
        with pytest.raises(UserError, match="see later ones.*newer transformers"):
            families.check_logprobs(folder, tmp_path)


@pytest.mark.parametrize("check", ["logprobs", "sampler"])
def test_the_sweep_notices_a_long_neighbour(tiny_model, tmp_path, monkeypatch, check):
    monkeypatch.setattr("rlhf.fast.probes.batch_limit", lambda _: math.inf)
    with pytest.raises(AssertionError, match="not close"):
        families.CHECKS[check](tiny_model("phi3"), tmp_path)


def test_under_longrope_only_long_batches_give_up_packing(tiny_model):
    policy = load_policy(flags(tiny_model("phi3")), families.tokenizer())
    assert policy.can_pack(EXAMPLES[1:]) and not policy.can_pack(EXAMPLES)
    weights = list(policy.parameters())
    together = torch.autograd.grad(policy(policy.collate(EXAMPLES)).logp.sum(), weights)
    apart = torch.autograd.grad(
        sum(policy(policy.collate([example])).logp.sum() for example in EXAMPLES), weights
    )
    torch.testing.assert_close(together, apart, atol=1e-4, rtol=1e-4)
    policy.transform = None  # the path for a head that the fused operation cannot reproduce
    same(policy(policy.collate(EXAMPLES)).logp, logprobs_of(plain(tiny_model("phi3"))))


def test_lengths_are_held_to_the_models_positions(tiny_model, train, saved, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0}  # past its limit, it keeps state between batches
    dynamic = tiny.save(tmp_path / "dynamic", "llama", rope_parameters=rope)
    with pytest.raises(UserError, match="does not fit the model's 2048 positions"):
        train("sft", model=dynamic, max_length=2049)
    with pytest.raises(UserError, match="does not fit the model's 128 positions"):
        train("sft", model=tiny_model("mpt"), max_length=129)
    args, short = flags(saved(), max_length=65), saved(n_positions=64)
    with pytest.raises(UserError, match="only 64 positions"):
        load_frozen(args, short, load_policy(args, tiny.tokenizer()))


@pytest.mark.parametrize(
    "family, cause", [("gemma4", "family gemma4.*no sequence classifier"), ("xlnet", "we pad")]
)
def test_a_family_that_cannot_be_a_reward_model_is_told_why(tiny_model, family, cause):
    with pytest.raises(UserError, match=cause):
        new_reward_model(flags(tiny_model(family)), families.tokenizer(), "text")


def test_an_unknown_family_is_not_blamed_on_the_connection(saved, tmp_path):
    path = shutil.copytree(saved(), tmp_path / "model") / "config.json"
    path.write_text(json.dumps({"model_type": "future"}), encoding="utf-8")
    with pytest.raises(UserError, match="future.*version of transformers"):
        load_policy(flags(path.parent), tiny.tokenizer())


def test_a_router_is_refused_as_a_target(tiny_model):
    args = flags(tiny_model("llama4"), use_peft=True, target_modules=["router"])
    with pytest.raises(UserError, match="router is not a plain linear layer"):
        load_policy(args, families.tokenizer())


def test_a_run_resumes_with_the_targets_that_it_began_with(tiny_model, train, monkeypatch):
    """The first release also adapted a state-space layer's `out_proj`."""
    options = {"model": tiny_model("mamba2"), "use_peft": True, "max_steps": 2, "save_steps": 1}
    options |= {"tokenizer_name_or_path": tiny_model("mamba2").parent / "words", "max_length": 64}
    tiny.tokenizer().save_pretrained(options["tokenizer_name_or_path"])
    with monkeypatch.context() as first_release:
        first_release.setattr(adapters, "is_bypassed", lambda *_: False)
        folder = train("sft", **options)
    want = load_file(shutil.move(folder / adapters.ADAPTER, folder.parent / "want"))
    for path in (folder / "adapter_config.json", folder / "rlhf.json"):
        path.unlink()
    shutil.rmtree(folder / "checkpoint-2", ignore_errors=True)
    Folder(folder).remove_model()
    train("sft", output=folder, resume=True, **options)
    assert any("out_proj" in name for name in want) and len(running.steps(folder)) == 2
    torch.testing.assert_close(load_file(folder / adapters.ADAPTER), want, atol=0, rtol=0)


def test_a_merged_result_keeps_the_processor(saved, train, tmp_path):
    start = shutil.copytree(saved("gemma3"), tmp_path / "start")
    names = ("preprocessor_config.json", "processor_config.json", "chat_template.json")
    for name in names:
        (start / name).write_text(json.dumps({"from": name}), encoding="utf-8")
    folder = train("sft", model=start, use_peft=True, merge_lora=True, max_steps=1)
    assert all((folder / name).read_bytes() == (start / name).read_bytes() for name in names)
    train("sft", folder, overwrite_output_dir=True, max_steps=1)  # a model of text alone
    assert not any((folder / name).exists() for name in names)


def test_an_export_keeps_the_vision_tower_and_rounds_nothing(tiny_model, tmp_path, capsys):
    start = shutil.copytree(tiny_model("qwen3_5"), tmp_path / "start")
    plain(start).bfloat16().save_pretrained(start)
    policy = load_policy(flags(start), families.tokenizer())
    families.train_a_step(policy)
    (tmp_path / "whole").mkdir()
    tokenizer = families.tokenizer_of(start)
    save_model(policy, tokenizer, {}, tmp_path / "whole")
    towers = [
        plain(folder).model.visual.float().state_dict() for folder in (start, tmp_path / "whole")
    ]
    torch.testing.assert_close(*towers, atol=0, rtol=0)

    shutil.rmtree(start)
    (tmp_path / "text").mkdir()
    save_model(policy, tokenizer, {}, tmp_path / "text")
    assert "only the weights in memory are saved" in capsys.readouterr().err
    for name in ("whole", "text"):
        again = load_policy(flags(tmp_path / name), families.tokenizer())
        torch.testing.assert_close(again.state_dict(), policy.state_dict(), atol=0, rtol=0)
