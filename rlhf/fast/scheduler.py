"""`generate.decode` with a KV cache, in which a waiting prompt takes a finished sample's place."""

from collections import deque

import torch

from rlhf.attention import to_device
from rlhf.fast.decoders import choose_decoder
from rlhf.fast.layers import decoding_weights
from rlhf.generate import Job, Steer, choose
from rlhf.model import Policy

# Decode steps between checks for finished samples, each of which waits for the GPU.
STEPS_AHEAD = {"cuda": 8}


def fill_gaps(going: list[int]) -> list[int]:
    """The same places, in the order that moves fewest: the last ones fill the gaps."""
    stay, last = set(going), [place for place in going if place >= len(going)]
    return [place if place in stay else last.pop() for place in range(len(going))]


def cached_decode(policy: Policy, jobs: list[Job], steer: Steer | None, batch_size: int) -> None:
    waiting, active = deque(job for job in jobs if job.room), list[Job]()
    if not waiting:
        return
    places = min(batch_size, len(waiting))
    capacity = max(len(job.prompt) + job.room for job in waiting)
    ahead = 1 if jobs[0].on_text else STEPS_AHEAD.get(policy.device.type, 1)
    tokens = torch.zeros(0, dtype=torch.long, device=policy.device)  # each active job's last
    with decoding_weights(policy, places * capacity):
        decoder = choose_decoder(policy, capacity)(policy, places, capacity)
        while waiting or active:
            free = places - len(active)
            # A prefill holds the others up, so it waits until a quarter of the places are free.
            if waiting and free >= (places / 4 if decoder.refills else places):
                served = [waiting.popleft() for _ in range(min(free, len(waiting)))]
                drawn = [choose(decoder.prefill([job.prompt for job in served]), served, steer)]
                active, tokens = active + served, torch.cat([tokens, drawn[0].tokens])
            else:
                served, drawn = active, []
                for _ in range(min(ahead, *(job.room for job in active))):
                    tokens = tokens.clamp(min=0)  # NO_TOKEN is no id; `job.add` raises for it
                    drawn.append(choose(decoder.decode_step(tokens), active, steer))
                    tokens = drawn[-1].tokens

            # Only here does the host wait for the device.
            columns = (torch.stack(part).tolist() for part in zip(*drawn, strict=True))
            for ids, logps in zip(*columns, strict=True):
                for job, token, logp in zip(served, ids, logps, strict=True):
                    if job.room:
                        job.add(token, logp)

            order = fill_gaps([place for place, job in enumerate(active) if job.room])
            if len(order) < len(active):  # finished samples cost nothing more
                decoder.keep(order)
                active, tokens = [active[i] for i in order], tokens[to_device(order, tokens.device)]
