import random

import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager

from rlhf.batch import Example, Sequence
from rlhf.fast import compile as compilation
from rlhf.fast import compiled_packing
from rlhf.fast.gpu_packing import DevicePacking
from rlhf.messages import UserError
from rlhf.model import Reference
from tests import running
from tests.test_model import policy_from


def without_code_generation():
    """Tracing and differentiation are the compiler's own. Returns the graphs, as they are made."""
    graphs = []
    compilation.OPTIONS = {"backend": lambda *a: graphs.append(a[0]) or aot_eager(*a)}
    torch.compiler.reset()
    return graphs


@pytest.fixture
def graphs(monkeypatch):
    monkeypatch.setattr(compilation, "OPTIONS", None)  # so that it is put back
    return without_code_generation()


def examples(seed):
    rng = random.Random(seed)

    def ids():
        return rng.choices(range(2, 300), k=rng.randint(1, 30))

    prompts = [ids() for _ in range(rng.randint(1, 4))]
    return [Example([Sequence.join(p, ids()) for _ in range(rng.randint(1, 2))]) for p in prompts]


def logp_and_gradients(policy, batch):
    logp = policy(policy.collate(batch)).logp
    return logp, torch.autograd.grad(
        logp.sum(), [p for p in policy.parameters() if p.requires_grad]
    )


@pytest.mark.parametrize(
    "family, flags, count",
    [
        ("llama", {}, 1),
        ("gpt2", {"gradient_checkpointing": True}, 1),
        ("llama", {"use_peft": True}, 2),  # the first block's input needs no gradient
    ],
)
def test_one_graph_serves_every_block_and_batch(saved, graphs, family, flags, count):
    folder = saved(family, num_hidden_layers=3) if family == "llama" else saved(family)
    eager, compiled = (policy_from(folder, compile=x, **flags) for x in (False, True))
    assert list(eager.state_dict()) == list(compiled.state_dict())
    as_long_as_wide = [Example([Sequence.join([3] * 32, [4])])]
    for batch in [as_long_as_wide, *map(examples, range(6)), []]:
        got, want = (logp_and_gradients(policy, batch) for policy in (compiled, eager))
        torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
    assert len(graphs) == count


def test_in_bf16_the_gradients_are_autocasts_and_the_reference_stays_frozen(saved, graphs):
    eager, policy = (policy_from(saved("llama"), "bfloat16", compile=x) for x in (False, True))
    got, want = (logp_and_gradients(x, examples(0)) for x in (policy, eager))
    for x, y in zip([got[0], *got[1]], [want[0], *want[1]], strict=True):
        assert x.dtype == torch.float32 and (x - y).norm() < 0.02 * y.norm()
    reference, batch = Reference(policy), policy.collate(examples(0))
    policy.net.model.layers[1].mlp.up_proj.weight.data *= 3
    assert torch.equal(reference(batch).logp, got[0])
    assert not torch.equal(policy(batch).logp, got[0])


@pytest.mark.parametrize("script, ranks", [("ppo", 0), ("reward", 2)])
def test_a_compiled_script_takes_the_same_steps(train, saved, graphs, script, ranks):
    flags = {"model": saved("llama"), "gradient_checkpointing": True}
    want = train(script, **flags)
    got = train(script, ranks=ranks, patch=without_code_generation, compile=True, **flags)
    for name in ("loss", "grad_norm"):
        curves = [[row[name] for row in running.steps(folder)] for folder in (got, want)]
        assert curves[0] == pytest.approx(curves[1], abs=1e-3)
    assert running.weights(got).keys() == running.weights(want).keys() and (ranks or graphs)


def test_a_layout_made_in_inference_mode_is_not_reused_in_backward(monkeypatch):
    monkeypatch.setattr(compiled_packing, "packing_for", DevicePacking)
    packing = compiled_packing.CompiledPacking([(0, 3), (0, 1), (0, 1)], torch.device("cpu"))
    x = torch.randn(5, 2, 8, requires_grad=True)
    with torch.inference_mode():
        packing.attend(None, x, x, x, 1.0)
    packing.attend(None, x, x, x, 1.0).sum().backward()
    torch.testing.assert_close(x.grad[3:], torch.ones(2, 2, 8))  # a lone token returns its value


def test_a_model_that_is_not_packed_says_that_nothing_compiles(saved, capsys):
    policy_from(saved("bloom"), compile=True)
    assert "--compile has no effect" in capsys.readouterr().err


def test_torch_compile_in_a_script_points_to_the_flag(train, tmp_path, capsys):
    line = "    policy = load_policy(args, data.tokenizer)\n"
    whole = running.edited("sft", tmp_path, (line, f"{line}    policy = torch.compile(policy)\n"))
    with pytest.raises(UserError, match="give --compile"):
        train(whole)
    net = f"{line}    policy.net = torch.compile(policy.net)\n"
    train(running.edited("sft", tmp_path, (line, net)))
    assert "give --compile" in capsys.readouterr().err
