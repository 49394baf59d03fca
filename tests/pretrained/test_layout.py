"""Adapters name the same modules here, in peft and in every class of a checkpoint."""

import json

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from rlhf.messages import UserError
from rlhf.pretrained import load_policy
from rlhf.pretrained.files import read_json
from rlhf.pretrained.save import save_model
from tests import families, running, tiny


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "qwen3_5", "llama4"])
def test_adapters_have_the_checkpoints_names_and_mean_the_language_model(tmp_path, family):
    peft, start = pytest.importorskip("peft"), families.save_tiny(family, tmp_path / "start")
    flags = families.flags(start, use_peft=True, target_modules=["q_proj", "v_proj"])
    policy = load_policy(flags, families.tokenizer())
    families.train_a_step(policy)
    (ours := tmp_path / "ours").mkdir()
    save_model(policy, families.tokenizer_of(start), {}, ours)
    assert all("language_model." in key for key in load_file(ours / "adapter_model.safetensors"))

    served = peft.PeftModel.from_pretrained(families.plain(start), ours)
    served.save_pretrained(theirs := tmp_path / "theirs")
    want = families.logprobs_of(served)
    assert not torch.allclose(want, families.logprobs_of(families.plain(start)), atol=1e-3)
    for model in (
        policy,
        *(load_policy(families.flags(x), families.tokenizer()) for x in (ours, theirs)),
    ):
        families.same(model(model.collate(families.EXAMPLES)).logp, want)


def test_adapters_with_a_tower_or_with_the_names_that_we_once_wrote(tmp_path):
    peft, start = pytest.importorskip("peft"), families.save_tiny("qwen3_5", tmp_path / "start")
    config = {"target_modules": ["q_proj", "qkv"], "init_lora_weights": False}
    text_part = families.plain(start, hf.AutoModelForCausalLM)
    for i, base in enumerate([text_part, families.plain(start)]):
        model = peft.get_peft_model(base, peft.LoraConfig(**config)).eval()
        model.peft_config["default"].init_lora_weights = True
        model.save_pretrained(folder := tmp_path / str(i))
        if base is not text_part:
            with pytest.raises(UserError, match="visual.*Merge it with peft"):
                load_policy(families.flags(folder), families.tokenizer())
            for name, weight in model.named_parameters():
                weight.data *= "visual" not in name or "lora_B" not in name
            model.save_pretrained(folder)
        policy = load_policy(families.flags(folder), families.tokenizer())
        families.same(policy(policy.collate(families.EXAMPLES)).logp, families.logprobs_of(model))


def test_a_resumed_adapter_of_a_model_with_a_tower_is_the_same(train, tmp_path):
    start = families.save_tiny("qwen3_5", tmp_path / "start")
    tiny.tokenizer().save_pretrained(start)  # it has more tokens, so the embeddings train too
    flags = {"model": start, "use_peft": True}
    folder = train("sft", max_steps=1, save_steps=1, **flags)
    train("sft", folder, max_steps=2, save_steps=1, resume=True, **flags)
    want = running.weights(train("sft", max_steps=2, **flags))
    torch.testing.assert_close(running.weights(folder), want, atol=0, rtol=0)


@pytest.mark.parametrize("place", ["language_model.model", "model"], ids=["older", "text only"])
@pytest.mark.parametrize("family", ["gemma3", "mistral3", "qwen3_5"])
def test_an_adapter_written_for_another_class_of_the_checkpoint(tmp_path, family, place):
    peft, start = pytest.importorskip("peft"), families.save_tiny(family, tmp_path / "start")
    config = peft.LoraConfig(target_modules=r".*language_model.*\.q_proj", init_lora_weights=False)
    model = peft.get_peft_model(families.plain(start), config).eval()
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained(theirs := tmp_path / "theirs")
    weights = load_file(path := theirs / "adapter_model.safetensors")
    save_file(
        {k.replace("model.language_model", place): x.clone() for k, x in weights.items()}, path
    )
    policy = load_policy(families.flags(theirs, use_peft=True), families.tokenizer())
    (ours := tmp_path / "ours").mkdir()
    save_model(policy, families.tokenizer_of(start), {}, ours)
    for net in (policy.net, peft.PeftModel.from_pretrained(families.plain(start), ours)):
        families.same(families.logprobs_of(net), families.logprobs_of(model))


def test_a_projector_in_an_adapter_matters_only_if_it_has_trained(tmp_path):
    peft, start = pytest.importorskip("peft"), families.save_tiny("qwen3_5", tmp_path / "start")
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["merger"])
    model = peft.get_peft_model(families.plain(start), config).eval()
    model.save_pretrained(folder := tmp_path / "adapter")
    load_policy(families.flags(folder), families.tokenizer())
    for weight in model.parameters():
        weight.data += weight.requires_grad
    model.save_pretrained(folder)
    with pytest.raises(UserError, match="merger.*Merge it with peft"):
        load_policy(families.flags(folder), families.tokenizer())


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_every_norm_that_trains_whole_reaches_peft(tmp_path, family):
    peft, start = pytest.importorskip("peft"), families.save_tiny(family, tmp_path / "start")
    flags = families.flags(start, use_peft=True, modules_to_save=["norm"])
    families.train_a_step(policy := load_policy(flags, families.tokenizer()))
    (folder := tmp_path / "adapter").mkdir()
    save_model(policy, families.tokenizer_of(start), {}, folder)
    assert any("input_layernorm" in key for key in load_file(folder / "adapter_model.safetensors"))
    want = families.logprobs_of(policy.net)
    opened = peft.PeftModel.from_pretrained(families.plain(start), folder)
    families.same(families.logprobs_of(opened), want)

    # An older config names only what peft now matches, and the weights show the rest.
    config = read_json(folder / "adapter_config.json")
    config["modules_to_save"] = [
        x for x in config["modules_to_save"] if not x.endswith(("_norm", "layernorm"))
    ]
    (folder / "adapter_config.json").write_text(json.dumps(config), encoding="utf-8")
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["norm"])
    model = peft.get_peft_model(families.plain(start), config).eval()
    model.save_pretrained(theirs := tmp_path / "theirs")
    for path, logp in [(folder, want), (theirs, families.logprobs_of(model))]:
        families.same(
            families.logprobs_of(load_policy(families.flags(path), families.tokenizer()).net), logp
        )
