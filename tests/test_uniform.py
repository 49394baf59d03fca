import random
from unittest.mock import Mock

import pytest
import torch

from rlhf import uniform
from rlhf.logprobs import Tiling, Transform, plain_logprobs
from rlhf.uniform import uniform_logprobs
from tests import running
from tests.test_logprobs import PeakBytes, count_flops

LOSSES = {
    "mean": lambda stats: -stats.logp.mean(),
    "weighted": lambda stats: stats.logp @ torch.linspace(1, 2, len(stats.logp)).to(stats.logp),
    "all but one token": lambda stats: stats.logp[:-1].sum(),
    "logsumexp counts more": lambda stats: (stats.picked - 2 * stats.logsumexp).sum(),
    "picked alone": lambda stats: stats.picked.sum(),
}


def compare_with_autograd(seed, loss, tiling, bf16=False, device="cpu", size=1):
    """A random case: ragged slices, bias, scale, cap, temperature, and some inputs frozen."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    n, vocabulary = size * rng.randint(4, 11), size * rng.randint(20, 70)
    inputs = [torch.randn(n, 16), torch.randn(vocabulary, 16) / 3, torch.randn(vocabulary)]
    inputs, targets = inputs[: 2 + seed % 2], torch.randint(vocabulary, (n,), device=device)
    trained = rng.sample(range(len(inputs)), rng.randint(1, len(inputs)))
    transform = Transform(rng.choice([1, 0.3]), [0, 0, 2.5][seed % 3], rng.choice([1, 0.7]))

    def run(function, dtype, **options):
        leaves = [
            x.to(device, dtype).detach().requires_grad_(i in trained) for i, x in enumerate(inputs)
        ]
        with torch.autocast(device, torch.bfloat16, enabled=bf16):
            stats = function(*[*leaves, None][:3], targets, transform, **options)
        return [stats.logp, *torch.autograd.grad(loss(stats), [leaves[i] for i in trained])]

    got = run(uniform_logprobs, torch.float32, tiling=tiling)
    for x, want in zip(got, run(plain_logprobs, torch.float64), strict=True):
        assert (x - want).norm() <= (2e-2 if bf16 else 1e-5) * want.norm()


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("loss", LOSSES)
def test_any_loss_gets_autograds_gradients(loss, bf16):
    for seed in range(12):
        compare_with_autograd(seed, LOSSES[loss], Tiling(rows=3, columns=16), bf16)


@pytest.mark.parametrize(
    ("trained", "grad", "products"), [(2, True, 3), (1, True, 2), (0, True, 1), (2, False, 1)]
)
def test_a_uniform_loss_makes_no_tile_twice(trained, grad, products):
    leaves = [torch.randn(n, 8, requires_grad=i < trained) for i, n in enumerate([96, 40])]
    with count_flops() as counter, torch.set_grad_enabled(grad):
        logp = uniform_logprobs(*leaves, None, torch.arange(96) % 40, tiling=Tiling(32, 16)).logp
        if logp.requires_grad:
            logp.mean().backward()
    assert counter.get_total_flops() == products * 2 * 96 * 8 * 40


def test_backward_can_run_twice():
    leaves = [torch.randn(shape, requires_grad=True) for shape in [(5, 4), (9, 4), (9,)]]
    loss = uniform_logprobs(*leaves, torch.arange(5), tiling=Tiling(rows=2)).logp.mean()
    want = torch.autograd.grad(plain_logprobs(*leaves, torch.arange(5)).logp.mean(), leaves)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(loss, leaves, retain_graph=True), want)


def test_entropy_is_given_on_request():
    inputs = (torch.randn(5, 4, requires_grad=True), torch.randn(9, 4), None, torch.arange(5))
    got = uniform_logprobs(*inputs, entropy=True, tiling=Tiling(rows=2))
    torch.testing.assert_close(got, plain_logprobs(*inputs, entropy=True))


def test_memory_does_not_grow_with_tokens_times_vocabulary():
    weight = torch.randn(20_000, 2, requires_grad=True)

    def peak(n):
        with PeakBytes() as meter:
            uniform_logprobs(torch.randn(n, 2), weight, None, torch.arange(n)).logp.sum().backward()
        return meter.peak

    small, large = peak(2048), peak(8192)
    assert large - small < 0.01 * (8192 - 2048) * 20_000 * 4


def use_small_slices(setattr=setattr):
    setattr(uniform, "choose_tiling", lambda _: Tiling(rows=4))


@pytest.mark.parametrize(
    "options", [{}, {"ranks": 2, "patch": use_small_slices}, {"use_peft": True}]
)
def test_sft_trains_as_with_plain_logits(train, monkeypatch, options):
    use_small_slices(monkeypatch.setattr)
    got, want = (train("sft", fused_logprobs=fused, **options) for fused in (True, False))
    for a, b in zip(running.steps(got), running.steps(want), strict=True):
        assert (a["loss"], a["grad_norm"]) == pytest.approx((b["loss"], b["grad_norm"]), rel=1e-5)


def test_sfts_loss_takes_the_short_way(train, monkeypatch):
    use_small_slices(monkeypatch.setattr)
    spy = Mock(wraps=uniform.in_slices)
    monkeypatch.setattr(uniform, "in_slices", spy)
    train("sft", max_steps=2)
    assert spy.call_count == 2
