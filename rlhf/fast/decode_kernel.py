"""A decode step's attention as one Triton kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["capacity", "window"])
def decode_kernel(
    q, k, v, keys, values, positions, out, scale, capacity, window,
    GROUP: tl.constexpr, D: tl.constexpr,
    GROUP_BLOCK: tl.constexpr, D_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program serves one key head of one sequence, and the GROUP query heads that share it."""
    head = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)).to(tl.int64)
    position = tl.load(positions + tl.program_id(0)).to(tl.int32)
    g, d = tl.arange(0, GROUP_BLOCK)[:, None], tl.arange(0, D_BLOCK)[None, :]
    queries, wanted = (head * GROUP + g) * D + d, (g < GROUP) & (d < D)
    query = tl.load(q + queries, mask=wanted, other=0.0)
    key = tl.load(k + head * D + d, mask=d < D, other=0.0)
    value = tl.load(v + head * D + d, mask=d < D, other=0.0)
    keys += head * capacity * D
    values += head * capacity * D
    tl.store(keys + position * D + d, key, mask=d < D)
    tl.store(values + position * D + d, value, mask=d < D)

    # A running softmax, which starts from the new token and goes on through the earlier ones.
    top = tl.sum(query.to(tl.float32) * key.to(tl.float32), 1) * scale
    total = tl.full((GROUP_BLOCK,), 1.0, tl.float32)
    mix = tl.zeros((GROUP_BLOCK, D_BLOCK), tl.float32) + value.to(tl.float32)
    for start in range(tl.maximum(position + 1 - window, 0), position, BLOCK):
        earlier = start + tl.arange(0, BLOCK)
        at, inside = earlier[:, None] * D + d, (earlier[:, None] < position) & (d < D)
        scores = tl.dot(query, tl.trans(tl.load(keys + at, mask=inside, other=0.0))) * scale
        scores = tl.where(earlier[None, :] < position, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        exp, rescale = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        block = tl.load(values + at, mask=inside, other=0.0)
        mix = mix * rescale[:, None] + tl.dot(exp.to(block.dtype), block)
        total, top = total * rescale + tl.sum(exp, 1), new_top
    tl.store(out + queries, (mix / total[:, None]).to(out.dtype.element_ty), mask=wanted)


def decode_attention(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, positions: Tensor,
    scale: float, window: int = 0,
) -> Tensor:  # fmt: skip
    """`StepAttention.attend` of `decoders.py`, reading no further than each sequence's length."""
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    out, sizes = torch.empty_like(q), (q.shape[1] // k.shape[1], q.shape[2])
    blocks = [max(triton.next_power_of_2(size), 16) for size in sizes]  # as tl.dot needs
    inputs = (q, k, v, keys, values, positions, out, scale, keys.shape[2], window or keys.shape[2])
    with torch.cuda.device_of(q):
        # Two stages of 16 KB of keys and of values fit a small GPU's shared memory.
        decode_kernel[k.shape[:2]](
            *inputs, *sizes, *blocks, max(8192 // blocks[1], 16), num_stages=2
        )
    return out
