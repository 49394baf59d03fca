import json
import shutil

import pytest
import torch
import transformers as hf

from benchmarks import random_models
from rlhf import attention
from rlhf.batch import Example, Sequence
from rlhf.flags.groups import ModelFlags
from rlhf.generate import Sampling, generate
from rlhf.messages import UserError
from rlhf.model import Reference
from rlhf.pretrained import load, load_policy
from rlhf.run import launch
from tests import running, tiny
from tests.test_model import EXAMPLES, policy_from

ZEN_3 = {"cpu_name": "AMD EPYC 7763"}
ZEN_4 = {"cpu_name": "AMD EPYC 9654", "avx512_bf16": True}
XEON = {"cpu_name": "Intel Xeon", "avx512_bf16": True}


@pytest.mark.parametrize(
    ("cpu", "asked", "chosen", "warns"),
    [
        (ZEN_4, "auto", torch.bfloat16, False),
        (ZEN_3, "auto", torch.float32, False),
        (XEON, "auto", torch.float32, False),
        (XEON | {"amx_bf16": True}, "auto", torch.bfloat16, False),
        (ZEN_4, "bfloat16", torch.bfloat16, False),
        (ZEN_3, "bfloat16", torch.bfloat16, True),
        (ZEN_3, "float32", torch.float32, False),
    ],
)
def test_the_compute_type(cpu, asked, chosen, warns, saved, monkeypatch, capsys):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: cpu)
    args = ModelFlags(model_name_or_path=str(saved()), torch_dtype=asked, device="cpu")
    assert load_policy(args, hf.AutoTokenizer.from_pretrained(saved())).dtype == chosen
    assert capsys.readouterr().err.count("as slow") == warns


@pytest.mark.parametrize("scaler, chosen", [(True, torch.float16), (False, torch.float32)])
def test_a_gpu_without_bf16_gets_float16_if_gradients_are_scaled(monkeypatch, scaler, chosen):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    args = ModelFlags()
    args.has_grad_scaler = scaler
    assert load.choose_dtype(args, torch.device("cuda")) == chosen


def test_only_launch_turns_cudnn_attention_off(monkeypatch, request):
    for name, result in {"is_available": True, "device_count": 1, "set_device": None}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, result=result: result)
    request.addfinalizer(lambda: torch.backends.cuda.enable_cudnn_sdp(True))
    torch.backends.cuda.enable_cudnn_sdp(True)
    assert load.choose_device(ModelFlags()).type == "cuda"
    assert torch.backends.cuda.cudnn_sdp_enabled()
    monkeypatch.setattr("sys.argv", ["script", "--model_name", "any"])
    launch(lambda args: None, ModelFlags)
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("flags", [{}, {"use_peft": True}, {"fused_logprobs": False}])
def test_bf16_keeps_logprobs_like_gpt2s_in_training_the_reference_and_the_sampler(tmp_path, flags):
    folder, seen = random_models.save_like_gpt2(tmp_path), []
    half, tokenizer = policy_from(folder, "bfloat16", **flags), tiny.tokenizer()
    steer = lambda logits, _: seen.append(logits[0]) or logits  # noqa: E731
    [sample] = generate(half, tokenizer, [[1, 2]], [[0]], Sampling(40, []), steer)
    net = hf.AutoModelForCausalLM.from_pretrained(folder)
    logits = net(torch.tensor([[1, 2, *sample.ids]])).logits[0, 1:-1]
    batch, at = (
        half.collate([Example([Sequence.join([1, 2], sample.ids)])]),
        (range(40), sample.ids),
    )
    assert logits.max() < -100 and (torch.stack(seen) - logits).abs().max() < 0.1
    for logp in (
        half(batch).logp,
        Reference(half)(batch).logp,
        torch.stack(seen).log_softmax(1)[at],
    ):
        assert (logp - logits.log_softmax(1)[at]).square().mean().sqrt() < 0.02


def test_weights_stay_on_the_host_until_they_are_rounded(saved, monkeypatch):
    """`test_cuda.py` measures the peak itself."""
    args = ModelFlags(model_name_or_path=saved("llama"))
    monkeypatch.setattr(load, "choose_device", lambda _: torch.device("meta"))
    net = load.read_net(args, load.Source.of(args), classifier=False)[0].net
    assert {p.device.type for p in net.parameters()} == {"cpu"}


@pytest.fixture
def wide(saved):
    return saved("llama", hidden_size=64, intermediate_size=64)


def test_in_4_bits_attention_and_activations_are_in_the_compute_type(wide, monkeypatch):
    pytest.importorskip("bitsandbytes")
    policy, types = policy_from(wide, "bfloat16", use_peft=True, load_in_4bit=True), set()
    attend = attention.masked_attention
    monkeypatch.setattr(
        attention, "masked_attention", lambda *a: types.update(x.dtype for x in a[:3]) or attend(*a)
    )
    policy.net.model.layers[1].mlp.up_proj.register_forward_hook(lambda *a: types.add(a[2].dtype))
    policy(policy.collate(EXAMPLES))
    assert types == {torch.bfloat16}


def test_a_checkpoint_that_is_stored_quantized(wide, train, tmp_path, capsys):
    pytest.importorskip("bitsandbytes")
    config = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    net = hf.AutoModelForCausalLM.from_pretrained(
        wide, quantization_config=config, device_map="cpu"
    )
    net.save_pretrained(stored := tmp_path / "stored")
    tiny.tokenizer().save_pretrained(stored)
    for flags, remedy in [
        ({}, "Add --use_peft"),
        ({"use_peft": True, "merge_lora": True}, "--merge_lora false"),
    ]:
        with pytest.raises(UserError, match=f"stored quantized.*{remedy}"):
            train("sft", model=stored, **flags)

    assert (train("grpo", model=stored, defaults=True) / "adapter_config.json").exists()
    adapter = train("sft", model=stored, use_peft=True, temperature=0, learning_rate=0.01)
    same = train("sft", model=wide, use_peft=True, load_in_4bit=True, learning_rate=0.01)
    losses = [[row["loss"] for row in running.steps(folder)] for folder in (adapter, same)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)
    samples = running.read_log(adapter, "samples")
    for model, want in ((stored, samples[0]), (adapter, samples[-1])):
        capsys.readouterr()
        words = ["--model_name", model, "--prompt", want["prompt"], "--temperature", 0]
        words += ["--max_new_tokens", 6, "--torch_dtype", "float32", "--device", "cpu"]
        running.call("sample", words)
        assert capsys.readouterr().out == want["completion"] + "\n"


def test_a_quantization_that_needs_a_missing_package_is_named(saved, tmp_path):
    path = shutil.copytree(saved("llama"), tmp_path / "model") / "config.json"
    more = {"quantization_config": {"quant_method": "gptq", "bits": 4}}
    path.write_text(json.dumps(json.loads(path.read_bytes()) | more), encoding="utf-8")
    with pytest.raises(UserError, match="cannot load.*Install that package"):
        policy_from(path.parent)


def test_revisions_are_honoured_and_an_adapter_remembers_its_bases(saved, train, tmp_path):
    repository = tmp_path / "cache/models--someone--model"
    (repository / "refs").mkdir(parents=True)
    for name, commit, family in (("main", "a" * 40, "gpt2"), ("old", "b" * 40, "llama")):
        shutil.copytree(saved(family), repository / "snapshots" / commit)
        (repository / "refs" / name).write_text(commit, encoding="utf-8")
    cache = {"cache_dir": str(tmp_path / "cache")}
    adapter = train("sft", model="someone/model", revision="old", use_peft=True, **cache)
    assert json.loads((adapter / "adapter_config.json").read_bytes())["revision"] == "old"
    for flags, family in [
        ({"model_name_or_path": "someone/model"}, "gpt2"),
        ({"model_name_or_path": "someone/model", "revision": "old"}, "llama"),
        ({"model_name_or_path": str(adapter)}, "llama"),
        ({"model_name_or_path": "someone/model", "peft_path": str(adapter)}, "llama"),
    ]:
        policy = load_policy(ModelFlags(device="cpu", **flags, **cache), tiny.tokenizer())
        assert policy.net.config.model_type == family
    with pytest.raises(UserError, match="Drop --revision"):
        policy_from(saved(), revision="old")


def test_a_router_loss_is_refused_unless_waived(monkeypatch, tmp_path):
    monkeypatch.setitem(tiny.FAMILIES, "mixtral", tiny.LLAMA | {"num_local_experts": 2})
    folder = tiny.save(tmp_path, "mixtral", output_router_logits=True)
    with pytest.raises(UserError, match="router loss.*--ignore_router_loss"):
        policy_from(folder)
    policy = policy_from(folder, ignore_router_loss=True)
    assert policy(policy.collate(EXAMPLES)).logp.requires_grad
