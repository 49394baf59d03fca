import functools
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from rlhf import logprobs
from rlhf.heads import ILQLHeads
from rlhf.logprobs import Tiling, Transform, fused_logprobs, plain_logprobs
from tests import running


def count_flops():
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    return FlopCounterMode(display=False, custom_mapping=in_place)


def compare_with_autograd(seed, tiling, dtype=torch.float32, device="cpu", size=1):
    """A random case: ragged tiles, bias, scale, cap, temperature, and a weight for each output."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    n, width, vocabulary = size * rng.randint(4, 9), 16, size * rng.randint(20, 70)
    hidden, weight, bias = (
        torch.randn(n, width),
        torch.randn(vocabulary, width) / 3,
        torch.randn(vocabulary),
    )
    inputs = [hidden.to(dtype), weight.to(dtype)] + ([bias.to(dtype)] if seed % 2 else [])
    targets, upstream = torch.randint(vocabulary, (n,)), torch.randn(3, n)
    targets[:2] = torch.tensor([0, vocabulary - 1])
    upstream[:, 2] = 0
    transform = Transform(rng.choice([1, 0.3]), [0, 0, 2.5][seed % 3], rng.choice([1, 0.7]))
    entropy = seed % 4 < 2

    def run(function, cast, **options):
        leaves = [cast(x).detach().requires_grad_() for x in inputs]
        where = leaves[0].device
        scores = function(*[*leaves, None][:3], targets.to(where), transform, entropy, **options)
        outputs = torch.stack([x for x in scores if x is not None])
        grads = torch.autograd.grad(outputs, leaves, upstream[: len(outputs)].to(outputs))
        return [x.double().cpu() for x in (outputs, *grads)]

    got = run(fused_logprobs, lambda x: x.to(device), tiling=tiling)
    for x, want in zip(got, run(plain_logprobs, torch.Tensor.double), strict=True):
        assert (x - want).norm() <= (1e-5 if dtype == torch.float32 else 2e-2) * want.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("seed", range(12))
def test_values_and_gradients_match_autograd(seed, dtype):
    compare_with_autograd(seed, Tiling(rows=3, columns=16, keep=0), dtype)


@pytest.mark.parametrize("keep", [150, 10**6], ids=["some", "all"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("seed", range(12))
def test_kept_tiles_give_the_same(seed, dtype, keep):
    compare_with_autograd(seed, Tiling(rows=3, columns=16, keep=keep), dtype)


def compare_under_autocast(seed, function, dtype=torch.bfloat16, device="cpu"):
    """A head like GPT-2's, whose mean row meets a huge feature; some inputs are frozen."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    inputs = [torch.randn(200, 16), torch.randn(3000, 16) / 3, torch.randn(3000)]
    inputs[0][:, 0] += 300
    inputs[1][:, 0] = -0.4 + torch.randn(3000) / 300
    inputs, targets = inputs[: 2 + seed % 2], torch.randint(3000, (200,), device=device)
    trained = rng.sample(range(len(inputs)), rng.randint(1, len(inputs)))
    transform, upstream = Transform(rng.choice([1, 0.3]), 0, rng.choice([1, 0.7])), torch.randn(200)

    def run(function, wide):
        leaves = [
            x.to(device, wide).detach().requires_grad_(i in trained) for i, x in enumerate(inputs)
        ]
        with torch.autocast(device, dtype, enabled=wide == torch.float32):
            stats = function(*[*leaves, None][:3], targets, transform, True)
        losses = [x @ upstream.to(x) for x in (stats.logp, stats.picked)]  # a policy's, a Q head's
        grads = [
            torch.autograd.grad(x, [leaves[i] for i in trained], retain_graph=True) for x in losses
        ]
        return torch.stack(stats), [*grads[0], *grads[1]]

    (got, grads), (want, true_grads) = (
        run(function, torch.float32),
        run(plain_logprobs, torch.float64),
    )
    assert want[0].mean() < -30 and (got - want).square().mean(1).sqrt().max() < 0.02
    for x, y in zip(grads, true_grads, strict=True):
        assert (x - y).norm() <= 2e-2 * y.norm()


@pytest.mark.parametrize("function", [fused_logprobs, plain_logprobs])
@pytest.mark.parametrize("seed", range(8))
def test_large_logits_survive_bf16_and_keep_their_meaning(seed, function):
    compare_under_autocast(seed, function)


@pytest.mark.parametrize("mask", [torch.finfo(torch.float32).min, -1e30, -1e9])
def test_a_bias_may_mask_whole_tiles(mask):
    torch.manual_seed(0)
    hidden, weight = torch.randn(5, 8, requires_grad=True), torch.randn(48, 8)
    inputs = (hidden, weight, mask * (torch.arange(48) >= 16), torch.arange(5))
    got, want = fused_logprobs(*inputs, tiling=Tiling(columns=16)), plain_logprobs(*inputs)
    torch.testing.assert_close(got.logp, want.logp)
    torch.testing.assert_close(*(torch.autograd.grad(x.logp.sum(), hidden) for x in (got, want)))


@pytest.mark.parametrize(("keep", "products"), [(100 * 40, 3), (100 * 40 - 1, 3.2), (0, 4)])
@pytest.mark.parametrize("n_live", [100, 64, 0])
def test_the_arithmetic_of_a_call(keep, products, n_live):
    """Backward works only on tokens with a gradient, and makes only tiles that were not kept."""
    torch.manual_seed(0)
    leaves = [torch.randn(shape, requires_grad=True) for shape in [(100, 8), (40, 8)]]
    inputs, upstream = (*leaves, None, torch.arange(100) % 40), 1.0 * (torch.randperm(100) < n_live)
    with count_flops() as counter:
        logp = fused_logprobs(*inputs, tiling=Tiling(columns=16, keep=keep)).logp
        grads = torch.autograd.grad(logp, leaves, upstream)
    assert counter.get_total_flops() == round(2 * 8 * 40 * (100 + (products - 1) * n_live))
    want = torch.autograd.grad(plain_logprobs(*inputs).logp, leaves, upstream)
    torch.testing.assert_close(grads, want)


@pytest.mark.parametrize("offset", [-150.0, 150.0])
def test_large_logits_lose_no_more_than_their_own_rounding(offset):
    torch.manual_seed(0)  # GPT-2's lie near −100
    inputs = [torch.randn(64, 8), torch.randn(500, 8), torch.full((500,), offset)]
    want = plain_logprobs(*(x.double() for x in inputs), torch.arange(64)).logp
    errors = [f(*inputs, torch.arange(64)).logp - want for f in (fused_logprobs, plain_logprobs)]
    assert errors[0].norm() < 2 * errors[1].norm()


def test_the_plain_form_is_a_log_softmax():
    hidden, weight, targets = torch.randn(4, 8), torch.randn(11, 8), torch.arange(4)
    scores = plain_logprobs(hidden, weight, None, targets, Transform(temperature=0.7), entropy=True)
    softmax = torch.distributions.Categorical(logits=hidden @ weight.T / 0.7)
    torch.testing.assert_close(
        (scores.logp, scores.entropy), (softmax.log_prob(targets), softmax.entropy())
    )


@pytest.mark.parametrize("n", [0, 3])
def test_no_tokens_or_no_upstream_gives_zero_gradients(n):
    leaves = [torch.randn(shape, requires_grad=True) for shape in [(n, 4), (9, 4), (9,)]]
    (0 * fused_logprobs(*leaves, torch.arange(n)).logp).sum().backward()
    assert not any(leaf.grad.any() for leaf in leaves)


def test_backward_can_run_twice():
    leaves = [torch.randn(shape, requires_grad=True) for shape in [(3, 4), (9, 4), (9,)]]
    loss = fused_logprobs(*leaves, torch.arange(3)).logp.sum()
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, leaves, retain_graph=True) for _ in "12")
    )


def test_many_tiles_lose_no_more_precision_than_one():
    torch.manual_seed(0)
    hidden, weight = torch.randn(1024, 16).bfloat16(), torch.randn(64, 16).bfloat16()
    targets = torch.randint(64, (1024,))

    def grad(function, dtype, **options):
        leaf = weight.to(dtype).detach().requires_grad_()
        function(hidden.to(dtype), leaf, None, targets, **options).logp.sum().backward()
        return leaf.grad.double()

    want = grad(plain_logprobs, torch.float64)
    one, many = (grad(fused_logprobs, torch.bfloat16, tiling=Tiling(rows=r)) for r in (1024, 4))
    assert (many - want).norm() < 2 * (one - want).norm()


class PeakBytes(TorchDispatchMode):
    """The most memory that tensors made inside it hold at one time."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor):
                storage = x.untyped_storage()
                reference = torch.multiprocessing.reductions.StorageWeakRef(storage)
                self.live[reference] = storage.nbytes()
        self.live = {reference: n for reference, n in self.live.items() if not reference.expired()}
        self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.mark.parametrize("training", [True, False])
def test_beyond_the_budget_memory_does_not_grow_with_tokens_times_vocabulary(training):
    weight, tiling = torch.randn(32_000, 2, requires_grad=True), Tiling(keep=2**24)

    def peak(n):
        with PeakBytes() as meter, torch.set_grad_enabled(training):
            scores = fused_logprobs(
                torch.randn(n, 2), weight, None, torch.arange(n), entropy=True, tiling=tiling
            )
            if training:
                (scores.logp + scores.entropy).sum().backward()
        return meter.peak

    small, large = peak(1024), peak(8192)
    assert 0 < large - small < 0.01 * (8192 - 1024) * 32_000 * 4


def test_without_gradients_no_tile_is_kept():
    weight = torch.randn(64_000, 2, requires_grad=True)
    with PeakBytes() as meter, torch.no_grad():
        fused_logprobs(torch.randn(256, 2), weight, None, torch.arange(256))
    assert meter.peak < 0.2 * 256 * 64_000 * 4


def test_no_ilql_head_holds_more_than_the_budget(monkeypatch):
    monkeypatch.setattr(logprobs, "choose_tiling", lambda _: Tiling(keep=0))
    heads = ILQLHeads(2, 50_000, two_qs=True)
    with PeakBytes() as meter:
        out = heads(torch.randn(4096, 2), torch.arange(4096))
        (out.q_logsumexp - out.q).sum().backward()
    assert meter.peak < 0.05 * 4096 * 50_000 * 4


@pytest.mark.parametrize(
    ("trained", "grad", "products"), [(2, True, 3), (1, True, 2), (0, True, 1), (2, False, 1)]
)
def test_by_default_no_product_is_wasted(trained, grad, products):
    leaves = [torch.randn(n, 2, requires_grad=i < trained) for i, n in enumerate([2048, 5000])]
    with count_flops() as counter, torch.set_grad_enabled(grad):
        logp = fused_logprobs(*leaves, None, torch.arange(2048)).logp
        if logp.requires_grad:
            logp.mean().backward()
    assert counter.get_total_flops() == products * 2 * 2048 * 2 * 5000


@pytest.mark.parametrize("options", [{}, {"ranks": 2}, {"use_peft": True}])
def test_sft_trains_as_with_plain_logits(train, options):
    got, want = (train("sft", fused_logprobs=fused, **options) for fused in (True, False))
    for a, b in zip(running.steps(got), running.steps(want), strict=True):
        assert (a["loss"], a["grad_norm"]) == pytest.approx((b["loss"], b["grad_norm"]), rel=1e-5)


@pytest.mark.parametrize("transform", [Transform(), Transform(2.0, 0.0, 0.5), Transform(1.0, 3.0)])
@pytest.mark.parametrize("low", [-torch.inf, torch.finfo(torch.float64).min])
@pytest.mark.parametrize("masked", [slice(0, 4), slice(4, 9), slice(7, 8)])
def test_a_bias_may_forbid_tokens_even_a_whole_tile(float64, transform, low, masked):
    torch.manual_seed(0)
    hidden, weight, bias = torch.randn(3, 5), torch.randn(12, 5), torch.randn(12)
    bias[masked] = low
    inputs, targets = [x.requires_grad_() for x in (hidden, weight, bias)], torch.arange(9, 12)
    fused = functools.partial(fused_logprobs, tiling=Tiling(2, 4))
    results = []
    for function in (fused, plain_logprobs):
        stats = function(*inputs, targets, transform, True)
        grads = torch.autograd.grad((stats.logp + stats.entropy).sum(), inputs)
        results.append([stats.logp, stats.entropy, *grads])
    assert all(x.isfinite().all() for x in results[0])
    torch.testing.assert_close(*results)
    if low == -torch.inf:
        forbidden = torch.full((3,), masked.start)
        torch.testing.assert_close(
            *(f(*inputs, forbidden, transform).logp for f in (fused, plain_logprobs))
        )
