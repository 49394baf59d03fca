"""`generate.decode` with a KV cache, in which a waiting prompt takes a finished sample's place.

Samples that are the same so far, as those of one prompt often are, share a place until they part.
"""

from collections import deque
from itertools import chain

import torch

from rlhf.attention import to_device
from rlhf.fast.decoders import choose_decoder
from rlhf.fast.layers import decoding_weights
from rlhf.fast.memory import sequences_that_fit
from rlhf.generate import Draw, Job, Prediction, Steer, choose
from rlhf.model import Policy

# Decode steps between checks for finished samples, each of which waits for the GPU.
STEPS_AHEAD = {"cuda": 8}

Twins = list[Job]  # the samples in one place


def twins_among(jobs: list[Job], share: bool) -> list[Twins]:
    """The unfinished jobs, by their tokens so far or else each alone."""
    groups: dict[object, Twins] = {}
    for job in (job for job in jobs if job.room):
        tokens = job.completion.ids or job.prompt  # once under way, these had one prompt
        groups.setdefault(tuple(tokens) if share else id(job), []).append(job)
    return list(groups.values())


def fewest_moves(old_places: list[int]) -> list[int]:
    """An order of these entries in which as many as possible stay in their old place.

    Samples that have just parted share an old place, and one of them can stay.
    """
    stay = {place: i for i, place in enumerate(old_places) if place < len(old_places)}
    moving = [i for i, place in enumerate(old_places) if stay.get(place) != i]
    return [stay[place] if place in stay else moving.pop() for place in range(len(old_places))]


def choose_for_each(prediction: Prediction, groups: list[Twins], steer: Steer | None) -> Draw:
    """From a prediction for each place to a token for each job."""
    jobs = [job for twins in groups for job in twins]
    if len(jobs) > len(groups):
        logits, hidden = prediction
        index = to_device([i for i, twins in enumerate(groups) for _ in twins], logits.device)
        prediction = logits.index_select(0, index), hidden.index_select(0, index)
    return choose(prediction, jobs, steer)


def cached_decode(
    policy: Policy, jobs: list[Job], steer: Steer | None, batch_size: int | None
) -> None:
    waiting, active = deque(job for job in jobs if job.room), list[Twins]()
    if not waiting:
        return
    capacity = max(len(job.prompt) + job.room for job in waiting)
    places = min(batch_size or sequences_that_fit(policy, capacity), len(waiting))
    ahead = 1 if jobs[0].on_text else STEPS_AHEAD.get(policy.device.type, 1)
    share = ahead == 1  # a host that runs ahead does not see where samples part
    with decoding_weights(policy, places * capacity):
        decoder = choose_decoder(policy, capacity)(policy, places, capacity)
        while waiting or active:
            free = places - sum(map(len, active))
            # A prefill holds the others up, so it waits until a quarter of the places are free.
            if waiting and free >= (places / 4 if decoder.refills else places):
                new = [waiting.popleft() for _ in range(min(free, len(waiting)))]
                served = twins_among(new, share)
                prediction = decoder.prefill([twins[0].prompt for twins in served])
                active, drawn = active + served, [choose_for_each(prediction, served, steer)]
            else:
                served, drawn = active, []
                tokens = to_device([twins[0].completion.ids[-1] for twins in active], policy.device)
                for _ in range(min(ahead, *(twins[0].room for twins in active))):
                    drawn.append(choose_for_each(decoder.decode_step(tokens), active, steer))
                    tokens = drawn[-1].tokens.clamp(min=0)  # NO_TOKEN is no id; `job.add` raises

            # Only here does the host wait for the device.
            columns = (torch.stack(part).tolist() for part in zip(*drawn, strict=True))
            for ids, logps in zip(*columns, strict=True):
                for job, token, logp in zip(chain(*served), ids, logps, strict=True):
                    if job.room:
                        job.add(token, logp)

            # Finished samples cost nothing more, and those that have parted each get a copy.
            going = [
                (i, twins) for i, old in enumerate(active) for twins in twins_among(old, share)
            ]
            going = [going[i] for i in fewest_moves([place for place, _ in going])]
            if (order := [place for place, _ in going]) != list(range(len(active))):
                decoder.keep(order)
            active = [twins for _, twins in going]
