"""Decoding on a GPU: a step as one CUDA graph, and its attention as one kernel."""

import functools
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from rlhf.logprobs import choose_tiling, tile_forward

Step = Callable[[], tuple[Tensor, ...]]


def uses_triton(device: torch.device) -> bool:
    return choose_tiling(device).forward is not tile_forward


def decode_kernel(device: torch.device, dtype: torch.dtype) -> Callable[..., Tensor] | None:
    """Ask before a capture: the first call tries Triton out, which waits for the device."""
    # Before capability 8.0, as on a T4, it would use no tensor cores and spill its registers.
    recent = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    if recent and dtype.itemsize == 2 and uses_triton(device):
        from rlhf.fast.decode_kernel import decode_attention

        return decode_attention
    return None


@functools.cache
def side_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # kept, as cuBLAS holds a workspace for every new stream


@functools.cache
def pool_owner(device: int) -> torch.cuda.CUDAGraph:
    """A small graph that lives for ever, so that all others can share its memory pool.

    No other graph may outlive its decoder: destroying one frees the cuBLAS workspace of its
    stream, even if a newer graph uses that (pytorch/pytorch#193402).
    """
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(side_stream(device)):
        graph.capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device=torch.device("cuda", device))
        graph.capture_end()
    return graph


def capture(step: Step) -> Step:
    """`step`, replayed from a graph. It must be safe to run twice on the same inputs."""
    device, graph = torch.cuda.current_device(), torch.cuda.CUDAGraph()
    stream, mode = side_stream(device), torch.cuda.get_sync_debug_mode()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        # A step that waits for the device raises here, cleanly, and not halfway through a capture.
        with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            eager = step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
        # Not `torch.cuda.graph`, which empties the allocator's cache, nor the global error mode,
        # which would also fail on what nccl's threads do meanwhile.
        graph.capture_begin(pool_owner(device).pool(), capture_error_mode="thread_local")
        try:
            outputs = step()
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)

    def replay() -> tuple[Tensor, ...]:
        graph.replay()
        return outputs

    for got, want in zip(replay(), eager, strict=True):
        if (got - want).float().norm() > 1e-2 * want.float().norm():
            raise RuntimeError("a step gives other numbers when it is replayed as a CUDA graph")
    return replay
