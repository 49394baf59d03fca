import copy

import pytest
import torch

from rlhf import logprobs
from rlhf.model import Reference
from tests.test_model import EXAMPLES, assert_same_as, policy_from


@pytest.fixture
def pair(saved):
    """A tied policy that adds its embedding's rows in place, and one that does not."""
    forked, stock = (policy_from(saved("gpt2")) for _ in "12")
    del stock.forward
    return forked, stock


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "opt"])
def test_a_tied_weight_gets_both_gradients(saved, family, fused):
    forked, stock = (policy_from(saved(family), fused_logprobs=fused) for _ in "12")
    assert forked.net.get_input_embeddings().weight is forked.net.get_output_embeddings().weight
    assert "forward" in vars(forked)
    assert_same_as(forked, stock.net)


def test_the_heads_gradient_is_never_copied(pair, monkeypatch):
    addresses = []

    def recycled_like(x, dtype):
        gradient = torch.empty_like(x, dtype=dtype)
        addresses.append(gradient.data_ptr())
        return gradient

    monkeypatch.setattr(logprobs, "recycled_like", recycled_like)
    policy = pair[0]
    policy(policy.collate(EXAMPLES)).logp.sum().backward()
    assert [policy.net.get_input_embeddings().weight.grad.data_ptr()] == addresses


def test_a_loss_that_leaves_the_head_out_gives_a_dense_gradient(pair):
    for policy in pair:
        policy.heads = lambda hidden, _: hidden[:, 0]
        batch = policy.collate(EXAMPLES)
        policy(batch).heads.sum().backward()
        policy.hidden(batch)[:, 1].sum().backward()
    torch.testing.assert_close(*(policy.net.get_input_embeddings().weight.grad for policy in pair))


def test_a_copy_and_a_reference_keep_their_own_weights(pair):
    policy, stock = pair
    twin, reference, batch = copy.deepcopy(policy), Reference(policy), policy.collate(EXAMPLES)
    policy.net.get_input_embeddings().weight.data.mul_(2)
    want = stock(batch).logp
    torch.testing.assert_close((twin(batch).logp, reference(batch).logp), (want, want))
    assert not torch.allclose(policy(batch).logp, want)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rms_norm_rounds_alike_with_and_without_gradients(saved, dtype):
    policy = policy_from(saved("llama"), dtype)
    batch = policy.collate(EXAMPLES)
    assert torch.equal(policy(batch).logp, torch.no_grad()(policy.forward)(batch).logp)
