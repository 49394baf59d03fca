"""A result is the starting folder, with only what training changed."""

import json
import re
import shutil

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from rlhf.merge import __main__ as merge
from rlhf.pretrained import load_policy, tensors
from rlhf.pretrained.save import save_model
from tests import families, tiny

MERGED = {"use_peft": True, "merge_lora": True}
PRIVATE = ["notes.jsonl", ".env", "model.onnx", "train.json", "id_rsa", "Data.CSV", "my.py"]
# These only look like a model's.
PRIVATE += ["db_config.json", "driver_licenses.txt", "spam.model", "tokenize_customers.py"]
PRIVATE += ["tokenized_train.json", "vocab_patients.txt"]
IDS = torch.tensor([[3, 4, 5, 6]])


def read(path):
    return json.loads(path.read_bytes())


@pytest.fixture
def start(saved, tmp_path):
    """As an older transformers saved it, in bf16, with files that we know nothing of."""
    folder = shutil.copytree(saved("llama", tie_word_embeddings=True), tmp_path / "start")
    config = read(folder / "config.json")
    del config["rope_parameters"], config["dtype"]
    config |= {"rope_theta": 777.0, "torch_dtype": "bfloat16", "unheard_of": [1]}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    weights = {k: x.bfloat16() for k, x in load_file(folder / "model.safetensors").items()}
    save_file(weights | {"mtp.w": torch.ones(2).half()}, folder / "model.safetensors")
    for name in ("LICENSE", "LLAMA_LICENSE.txt", "odd.params", "README.md", *PRIVATE):
        (folder / name).write_text(name, encoding="utf-8")
    (downloads := folder / ".cache/huggingface/download").mkdir(parents=True)
    (downloads / "odd.params.metadata").touch()  # as `hf download --local-dir` records it
    return folder


@pytest.mark.parametrize("flags", [{}, MERGED], ids=["whole", "merged"])
def test_only_the_trained_weights_and_their_type_change(train, start, flags, capsys):
    folder = train("sft", model=start, **flags)
    assert read(folder / "config.json") == read(start / "config.json") | {"torch_dtype": "float32"}
    for name in (
        "LICENSE",
        "LLAMA_LICENSE.txt",
        "odd.params",
        "tokenizer.json",
        "tokenizer_config.json",
    ):
        assert (folder / name).read_bytes() == (start / name).read_bytes()
    assert not any((folder / name).exists() for name in PRIVATE)
    named = ", ".join(re.findall("may be private: (.*)", capsys.readouterr().err)).split(", ")
    assert sorted(named) == sorted({*PRIVATE} - {"notes.jsonl", ".env", "model.onnx", "Data.CSV"})
    before, after = (load_file(f / "model.safetensors") for f in (start, folder))
    assert before.keys() == after.keys()
    for key in before:
        is_trained = "_proj" in key if flags else key != "mtp.w"
        assert (after[key].dtype == torch.float32) == is_trained
        assert torch.equal(before[key], after[key].to(before[key].dtype)) or is_trained


def test_an_adapter_takes_no_private_file_for_its_tokenizers(train, start):
    folder = train("sft", model=start, use_peft=True)
    assert not any((folder / name).exists() for name in PRIVATE)


def test_only_the_code_that_the_model_refers_to_is_copied(train, start):
    config = read(start / "config.json") | {"auto_map": {"AutoModel": "modeling_own.xOwnModel"}}
    (start / "config.json").write_text(json.dumps(config), encoding="utf-8")
    code = {
        "modeling_own.py": "from .layers import f",
        "layers.py": "from . import ops",
        "ops.py": "",
    }
    for name, text in code.items():
        (start / name).write_text(text, encoding="utf-8")
    assert {path.name for path in train("sft", model=start).glob("*.py")} == code.keys()


def test_a_runs_result_passes_on_nothing_that_was_put_beside_it(train, start):
    (first := train("sft", model=start)).joinpath("secret.json").write_bytes(b"{}")
    second = train("sft", model=first)
    assert (second / "LICENSE").exists() and not (second / "secret.json").exists()


@pytest.mark.parametrize("flags", [{}, MERGED], ids=["whole", "merged"])
def test_a_new_template_and_its_tokens_reach_every_reader(train, start, flags):
    folder = train("sft", model=start, template_name="chatml", **flags)
    old, new = (read(f / "tokenizer.json") for f in (start, folder))
    assert old | {"added_tokens": new["added_tokens"]} == new
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    text = tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    assert ids == tokenizer.encode(text) and ids[0] == len(tokenizer) - 2
    net = hf.AutoModelForCausalLM.from_pretrained(folder)
    assert (
        net(IDS).logits.shape[-1] == len(tokenizer)
        and net.config.rope_parameters["rope_theta"] == 777
    )
    assert net.generation_config.eos_token_id == [len(tokenizer) - 1, tiny.tokenizer().eos_token_id]
    assert read(folder / "tokenizer_config.json")["eos_token"] == "<|im_end|>"


def test_a_template_that_writes_the_old_end_token_keeps_it(train, start, tmp_path):
    (path := tmp_path / "own.jinja").write_text(
        "{{ eos_token }}{% for m in messages %}{{ m.content }}<|end|>{% endfor %}", encoding="utf-8"
    )
    (tokenizer := tiny.tokenizer()).add_tokens(["<|end|>"], special_tokens=True)
    tokenizer.save_pretrained(start)
    folder = train("sft", model=start, template_name=str(path))
    assert read(folder / "generation_config.json")["eos_token_id"][0] == len(tokenizer) - 1
    assert hf.AutoTokenizer.from_pretrained(folder).eos_token == tokenizer.eos_token


@pytest.mark.parametrize(
    "flags",
    [{}, {"modules_to_save": "embed_tokens"}, {"modules_to_save": "lm_head"}]
    + [{"target_modules": ["q_proj", "lm_head"]}],
)
def test_a_merge_in_shards_equals_peft(train, start, tmp_path, monkeypatch, flags):
    peft = pytest.importorskip("peft")
    adapter = train("sft", model=start, use_peft=True, learning_rate=0.01, **flags)
    assert ("rlhf.merge" in (adapter / "README.md").read_text("utf-8")) == (
        "modules_to_save" in flags
    )
    monkeypatch.setattr(tensors, "SHARD_BYTES", 20_000)
    folder = merge.main(merge.Args(model_name_or_path=adapter, output_dir=tmp_path / "merged"))
    assert len(list(folder.glob("model-*-of-*.safetensors"))) > 1
    base = hf.AutoModelForCausalLM.from_pretrained(start, dtype=torch.float32)
    want = peft.PeftModel.from_pretrained(base, adapter)(IDS).logits
    got = hf.AutoModelForCausalLM.from_pretrained(folder)(IDS).logits
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "script, flags", [("sft", {"num_layers_unfrozen": 1}), ("ilql", {"freeze_model": True})]
)
def test_a_frozen_tensor_that_loading_rounds_is_saved_as_stored(train, start, script, flags):
    before = load_file(start / "model.safetensors")
    key = "model.layers.0.input_layernorm.weight"
    before = {k: x.clone() for k, x in before.items()} | {key: torch.rand(len(before[key]))}
    save_file(before, start / "model.safetensors")
    folder = train(script, model=start, **flags)
    assert torch.equal(load_file(folder / "model.safetensors")[key], before[key])


def test_a_language_model_made_from_a_classifier_is_stored_as_one(train, saved):
    folder = train("sft", model=saved("gpt2", ("score",)))
    assert read(folder / "config.json")["architectures"] == ["GPT2LMHeadModel"]
    assert (
        load_file(folder / "model.safetensors").keys()
        == load_file(f"{saved()}/model.safetensors").keys()
    )


@pytest.mark.parametrize("family", ["gemma4", "gemma4_text", "gemma3n_text", "phi"])
def test_every_table_of_tokens_grows_and_is_saved(train, tmp_path, family):
    start = families.save_tiny(family, tmp_path / "start")
    tiny.tokenizer().save_pretrained(start)  # it has more tokens
    adapter = train("sft", model=start, use_peft=True)
    folder = merge.main(merge.Args(model_name_or_path=adapter, output_dir=tmp_path / "merged"))
    want = families.logits_of(families.plain(folder), ids := [3, len(tiny.tokenizer()) - 1, 4])
    policy = load_policy(families.flags(adapter, seed=7), tiny.tokenizer())
    (base := families.plain(start)).resize_token_embeddings(len(tiny.tokenizer()))
    opened = pytest.importorskip("peft").PeftModel.from_pretrained(base, adapter)
    for net in (policy.net, opened):
        families.same(families.logits_of(net, ids), want)


def test_an_adapters_tokenizer_is_its_bases_though_that_names_no_class(train, saved, tmp_path):
    start = shutil.copytree(saved("bert"), tmp_path / "start")
    tiny.tokenizer("bert").save_pretrained(start)
    (start / "tokenizer_config.json").write_bytes(b'{"model_max_length": 64}')
    folders = (start, train("reward", model=start, use_peft=True))
    want, got = (hf.AutoTokenizer.from_pretrained(folder) for folder in folders)
    assert got("the", "cat") == want("the", "cat") and "token_type_ids" in got("the", "cat")


def test_merging_an_adapter_whose_tokenizer_has_a_token_more(train, start, tmp_path):
    adapter = train("sft", model=start, use_peft=True)
    (tokenizer := tiny.tokenizer()).add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained(adapter)
    folder = merge.main(merge.Args(model_name_or_path=adapter, output_dir=tmp_path / "merged"))
    assert hf.AutoModelForCausalLM.from_pretrained(folder)(IDS).logits.shape[-1] == len(tokenizer)


@pytest.mark.parametrize("form", ["bare names", "pickle"])
def test_older_forms_of_weights_give_the_same_result(train, saved, tmp_path, form):
    start = shutil.copytree(saved(), tmp_path / "start")
    weights = {k: x.clone() for k, x in load_file(start / "model.safetensors").items()}
    (start / "model.safetensors").unlink()
    if form == "pickle":
        weights["lm_head.weight"] = weights["transformer.wte.weight"]
        torch.save(weights, start / "pytorch_model.bin")
    else:
        weights = {key.removeprefix("transformer."): x for key, x in weights.items()}
        save_file(weights, start / "model.safetensors")
    for flags in ({}, MERGED):
        folders = [train("sft", model=model, **flags) for model in (start, saved())]
        assert load_file(folders[0] / "model.safetensors").keys() == weights.keys()
        got, want = (hf.AutoModelForCausalLM.from_pretrained(f)(IDS).logits for f in folders)
        torch.testing.assert_close(got, want)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("family", ["glm4_moe", "nemotron_h", "ernie4_5_moe"])
def test_a_router_runs_and_is_saved_in_fp32(tmp_path, family, lora):
    start = families.save_tiny(family, tmp_path / "start")
    flags = families.flags(start, torch_dtype="bfloat16", use_peft=lora)
    policy, stock = load_policy(flags, families.tokenizer()), families.plain(start)
    name = next(name for name, _ in stock.named_modules() if name.endswith(".gate"))
    x = torch.randn(1, 500, families.VOCABULARY)
    with policy.autocast():
        got = policy.net.get_submodule(name)(x)
    torch.testing.assert_close(got, stock.get_submodule(name)(x), atol=0, rtol=0)

    families.train_a_step(policy)
    (output := tmp_path / "result").mkdir()
    save_model(policy, families.tokenizer_of(start), {}, output, torch.bfloat16, merge=True)
    for key, x in load_file(output / "model.safetensors").items():
        assert (x.dtype == torch.float32) == (".gate.weight" in key or "e_score" in key), key


def test_one_block_trains_a_module_whole_and_the_others_adapt_it(train, start):
    folder = train("sft", model=start, use_peft=True, modules_to_save="layers.1.mlp")
    base = hf.AutoModelForCausalLM.from_pretrained(start, dtype=torch.float32)
    want = pytest.importorskip("peft").PeftModel.from_pretrained(base, folder)(IDS).logits
    families.same(
        load_policy(families.flags(folder), tiny.tokenizer()).net(IDS).logits, want.detach()
    )


def test_a_shorter_table_in_an_adapter_does_not_shrink_the_vocabulary(train, tmp_path):
    sizes = {"vocab_size": 400, "vocab_size_per_layer_input": 380}
    start = families.save_tiny("gemma3n_text", tmp_path / "start", **sizes)
    tiny.tokenizer().save_pretrained(start)
    folder = train("sft", model=start, use_peft=True, modules_to_save="embed_tokens_per_layer")
    assert load_policy(families.flags(folder), tiny.tokenizer()).vocab_size == 400


def test_a_chain_of_adapters_keeps_every_end_token(train, saved):
    first = train(
        "sft", model=saved("llama", eos_token_id=5), use_peft=True, template_name="chatml"
    )
    folders = (first, train("dpo", model=first, use_peft=True))
    want, got = (read(folder / "generation_config.json")["eos_token_id"] for folder in folders)
    assert got == want and len(want) == 3
