import functools
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from rlhf import attention
from rlhf.batch import Example, Sequence
from rlhf.fast import memory
from tests.test_model import EXAMPLES, policy_from


def test_a_batch_keeps_no_mask_after_its_forward_pass(saved, monkeypatch):
    policy, masks, make = policy_from(saved("llama")), [], attention.Packing.mask

    def mask(*args):
        masks.append(weakref.ref(made := make(*args)))
        return made

    monkeypatch.setattr(attention.Packing, "mask", mask)
    batch = policy.collate(EXAMPLES)
    with torch.no_grad():
        policy(batch)
    assert len(masks) == 1 and masks[0]() is None  # made once for both layers, and freed


@pytest.mark.parametrize(
    "flags", [{}, {"use_peft": True}, {"use_peft": True, "load_in_4bit": True}]
)
def test_a_token_keeps_the_activations_that_the_manual_says(saved, monkeypatch, flags):
    if "load_in_4bit" in flags:
        pytest.importorskip("bitsandbytes")
    for limit in ("DIRECT_TOKENS", "GROUP_TOKENS"):  # torch's kernel, which keeps what flash does
        monkeypatch.setattr(attention, limit, 0)

    # On CUDA, RMSNorm is one kernel that keeps only its input. A CPU's is made of several steps.
    lean = functools.partial(checkpoint, F.rms_norm, use_reentrant=False)
    monkeypatch.setattr(F, "rms_norm", lean)

    def kept(layers, tokens):
        folder = saved("llama", hidden_size=128, intermediate_size=384, num_hidden_layers=layers)
        policy, storages = policy_from(folder, "bfloat16", **flags), {}

        def note(x):
            # Held, since a freed storage's address may be used again.
            storages[x.untyped_storage().data_ptr()] = x.untyped_storage()
            return x

        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            graph = policy(policy.collate([Example([Sequence.join([1] * tokens, [2])])]))
        return sum(x.nbytes() for x in storages.values()) * graph.logp.requires_grad

    each = (kept(3, 20) - kept(3, 10) - kept(2, 20) + kept(2, 10)) / 10
    assert 0.85 < each / (18 * 128 + 8 * 384) < 1.1


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma3"])
def test_default_batches_grow_with_the_free_memory(saved, monkeypatch, family):
    policy, sizes = policy_from(saved(family), "bfloat16"), []
    assert (memory.sequences_that_fit(policy, 100), memory.scoring_budget(policy)) == (32, 4096)
    for free in (1e3, 2e7, 4e7, 1e12):
        monkeypatch.setattr(memory, "free_bytes", lambda _, free=free: free)
        memory.set_training_budget([policy], checkpointing=False, shards=1)
        sizes.append((memory.sequences_that_fit(policy, 100), policy.token_budget))
        assert sizes[-1][0] == 1 or memory.cache_bytes(policy, 100 * sizes[-1][0]) < free / 2
    assert sizes[0] == (1, 256) and sizes[-1] == (1024, 16384)
    assert all(a < b for a, b in zip(sizes[1], sizes[2], strict=True))
    monkeypatch.setattr(memory, "free_bytes", lambda _: 4e7)
    memory.set_training_budget([policy, policy], checkpointing=False, shards=1)  # as with a critic
    assert policy.token_budget <= sizes[2][1] / 2


def test_a_resumed_run_has_the_budget_of_a_new_one(saved, monkeypatch):
    policy, budgets = policy_from(saved("llama"), "bfloat16"), []
    state = 8 * sum(p.numel() for p in policy.parameters() if p.requires_grad)
    for free, is_resumed in ((4e7, False), (4e7 - state, True), (4e7 - state, False)):
        monkeypatch.setattr(memory, "free_bytes", lambda _, free=free: free)
        memory.set_training_budget([policy], False, 1, is_resumed)
        budgets.append(policy.token_budget)
    assert budgets[0] == budgets[1] > budgets[2]
