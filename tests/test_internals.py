"""If one of these fails, transformers has changed a private API: fix rlhf/compat/internals.py."""

import re

import torch
import transformers as hf
from safetensors.torch import load_file

from rlhf.compat import internals
from tests import families, tiny
from tests.running import ROOT


def test_no_other_file_uses_them():
    used = re.compile(
        r"\._model_mapping|\._attn_impl|_keep_in_fp32|_keys_to_ignore|all_tied_weights_keys"
        r"|\._from_model_config|from transformers\.\w+ import"
    )
    users = [p.name for p in ROOT.glob("rlhf/**/*.py") if used.search(p.read_text("utf-8"))]
    assert users == ["internals.py"]


def test_auto_classes_and_attention():
    assert internals.has_class_for(hf.AutoModelForCausalLM, hf.GPT2Config())
    assert not internals.has_class_for(hf.AutoModelForCausalLM, hf.T5Config())
    net = tiny.model("llama")
    net.set_attn_implementation("eager")
    assert internals.attention_of(net.config) == "eager"


def test_tied_and_unsaved_weights(tmp_path):
    net = tiny.model("gpt2")
    assert internals.tied_weights(net) == {"lm_head.weight", "transformer.wte.weight"}
    assert not internals.unsaved_weights(net)
    net._keys_to_ignore_on_save = {"transformer.wpe.weight"}
    net.save_pretrained(tmp_path)
    assert not load_file(tmp_path / "model.safetensors").keys() & internals.unsaved_weights(net)


def test_weights_that_stay_in_fp32_and_names_on_disk(tmp_path):
    folder = families.save_tiny("deepseek_v3", tmp_path)
    net = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    weights, patterns = net.state_dict(), internals.fp32_patterns(net)
    wide = {name for name, x in weights.items() if x.dtype == torch.float32}
    assert wide and wide == {x for x in weights if any(re.search(p, x) for p in patterns)}
    stored = load_file(folder / "model.safetensors").keys() - {families.UNREAD}
    assert internals.as_stored(net, weights).keys() == stored != weights.keys()


def test_an_edited_generation_config_says_so():
    config = tiny.model().generation_config
    assert config.to_dict()["_from_model_config"]
    internals.mark_as_edited(config)
    assert not config.to_dict()["_from_model_config"]


def test_pickled_weights(tmp_path):
    torch.save({"a": torch.ones(2)}, tmp_path / "pytorch_model.bin")
    assert internals.read_pickled_weights(tmp_path / "pytorch_model.bin")["a"].tolist() == [1, 1]
