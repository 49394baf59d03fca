import itertools
import random

import pytest
import torch
import torch.nn.functional as F

from rlhf.attention import MIN_SHARED, Packing
from rlhf.batch import Example, Sequence, collate
from rlhf.fast.gpu_packing import DevicePacking


def compare_with_each_sequence_alone(
    seed, longest, form=Packing.attend, dtype=torch.float32, device="cpu", most=3, window=0
):
    rng = random.Random(seed)
    torch.manual_seed(seed)

    def ids():
        return rng.choices(range(3), k=rng.randint(1, longest))

    opening = [2] * MIN_SHARED * (seed % 2)
    prompts = [opening * (i != 2) + ids() for i in range(5)]
    examples = [
        Example([Sequence.join(p, ids()) for _ in range(rng.randint(1, most))]) for p in prompts
    ]
    if most > 1:  # all of the second is shared
        examples.append(Example([Sequence.join([1], [2, 2, 0]), Sequence.join([1], [2])]))
    batch = collate(examples, torch.device(device), packed=True)
    # q, k and v depend on token and position alone, so a shared row has only one meaning.
    table = torch.randn(3, 2 * longest + 3 + MIN_SHARED, 8, 16, device=device, requires_grad=True)

    def qkv(tokens, positions, dtype):
        return table[tokens, positions].to(dtype).split([4, 2, 2], dim=1)

    packing, layer = (
        DevicePacking(batch.packing.spans, table.device),
        [None] * (form.__name__ == "attend"),
    )
    got = form(packing, *layer, *qkv(batch.input_ids[0], batch.position_ids[0], dtype), 0.3, window)
    got, want = got[batch.rows].float(), []
    for s in (sequence for example in examples for sequence in example.sequences):
        q, k, v = (x.transpose(0, 1) for x in qkv(s.ids, range(len(s.ids)), torch.float32))
        mask = torch.ones(len(s.ids), len(s.ids), dtype=torch.bool, device=device).tril()
        mask = mask.triu(1 - window) if window else mask
        out = F.scaled_dot_product_attention(q, k, v, mask, scale=0.3, enable_gqa=True)
        want.append(out.transpose(0, 1)[:-1][s.is_answer[1:]])
    want, upstream = torch.cat(want), torch.randn_like(got)
    grads = [torch.autograd.grad(out, table, upstream)[0] for out in (got, want)]
    for x, y in ((got, want), grads):
        assert (x - y).norm() <= (1e-5 if dtype == torch.float32 else 2e-2) * y.norm()


@pytest.mark.parametrize("longest", [3, 30, 700, 1200])
@pytest.mark.parametrize("seed", range(4))
def test_packed_rows_match_each_sequence_alone(seed, longest):
    compare_with_each_sequence_alone(seed, longest)


@pytest.mark.parametrize("longest, most", [(1, 1), (3, 3), (30, 1), (30, 3), (200, 2)])
@pytest.mark.parametrize("seed", range(4))
def test_runs_padded_to_one_width_match_each_sequence_alone(seed, longest, most):
    compare_with_each_sequence_alone(seed, longest, DevicePacking.attend, most=most)


@pytest.mark.parametrize("form", [Packing.attend, DevicePacking.attend])
@pytest.mark.parametrize("window", [1, 7, 500])
@pytest.mark.parametrize("seed", range(2))
def test_a_sliding_window_counts_positions_within_a_sequence(seed, window, form):
    compare_with_each_sequence_alone(seed, 30, form, window=window)


def test_one_long_example_does_not_make_every_short_one_as_wide():
    examples = [Example([Sequence.join([1] * n, [2])]) for n in [1000] + [10] * 100]
    cpu = torch.device("cpu")
    tokens, _, _ = DevicePacking(collate(examples, cpu, packed=True).packing.spans, cpu).rows
    assert tokens.shape == (2, 1008)


def test_bf16():
    compare_with_each_sequence_alone(0, 30, dtype=torch.bfloat16)


@pytest.mark.parametrize("window", [0, 4])
@pytest.mark.parametrize("seed", range(4))
def test_the_layout_given_to_flash_attention(seed, window, monkeypatch):
    def varlen(q, k, v, cu_q, cu_k, max_q, max_k, *, scale, window_size, enable_gqa):
        """Flash attention's contract: a causal window aligned at the bottom right."""
        left, right = window_size
        assert right == 0 and (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max())
        outputs = []
        for (a, b), (c, d) in zip(itertools.pairwise(cu_q), itertools.pairwise(cu_k), strict=True):
            mask = torch.ones(b - a, d - c, dtype=torch.bool).tril(int((d - c) - (b - a)))
            mask = mask.triu(int((d - c) - (b - a)) - left) if left >= 0 else mask
            parts = (x.transpose(0, 1) for x in (q[a:b], k[c:d], v[c:d]))
            outputs.append(
                F.scaled_dot_product_attention(*parts, mask, scale=scale, enable_gqa=enable_gqa)
            )
        return torch.cat(outputs, dim=1).transpose(0, 1)

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", varlen)
    compare_with_each_sequence_alone(seed, 9, DevicePacking.flash, window=window)


def test_a_shared_prompt_runs_once_and_nothing_is_padded():
    pair = Example([Sequence.join([1, 2, 3], [4, 5, 0]), Sequence.join([1, 2, 3], [6, 0])])
    batch = collate([pair, Example([Sequence.join([7], [8])])], torch.device("cpu"), packed=True)
    assert batch.input_ids.tolist() == [[1, 2, 3, 4, 5, 6, 7]]
    assert batch.position_ids.tolist() == [[0, 1, 2, 3, 4, 3, 0]]
    assert batch.rows.tolist() == [2, 3, 4, 2, 5, 6]
    assert batch.targets.tolist() == [4, 5, 0, 6, 0, 8]


def test_an_opening_runs_once_for_a_whole_batch_and_a_prompt_once_for_its_answers():
    opening = list(range(100, 100 + MIN_SHARED))
    rows = [([1, 2], [3, 0]), ([1, 2], [4, 0]), ([1, 2], [4, 0]), ([5], [6, 0])]
    examples = [Example([Sequence.join(opening + prompt, answer)]) for prompt, answer in rows]
    batch = collate(examples, torch.device("cpu"), packed=True)
    assert batch.input_ids.tolist() == [[*opening, 1, 2, 3, 4, 5, 6]]
    assert (batch.position_ids[0, MIN_SHARED:] - MIN_SHARED).tolist() == [0, 1, 2, 2, 0, 1]
    assert (batch.rows - MIN_SHARED).tolist() == [1, 2, 1, 3, 1, 3, 4, 5]
    apart = collate(examples, torch.device("cpu"), packed=True, share=False)
    assert apart.input_ids.numel() == 4 * MIN_SHARED + 11
