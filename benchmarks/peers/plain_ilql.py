"""ILQL the plain way, laid out as trlx does it: padded rows, dense logits and dense Q values.

It shares no code with `rlhf/`. Its heads run only at action positions and its AdamW is fused.

    python plain_ilql.py DTYPE START_FOLDER BATCHES.jsonl BATCH_SIZE LEARNING_RATE OUTPUT_DIR
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

TAU, GAMMA, CQL_SCALE, ALPHA = 0.6, 0.99, 0.1, 1e-4


def read_head(stored: dict[str, Tensor], name: str) -> nn.Module:
    layers = []
    for part in ("inner", "out"):
        weight, bias = stored[f"{name}.{part}.weight"], stored[f"{name}.{part}.bias"]
        layers.append(nn.Linear(weight.shape[1], weight.shape[0]))
        layers[-1].load_state_dict({"weight": weight, "bias": bias})
    return nn.Sequential(layers[0], nn.ReLU(), layers[1])


def loss_of(
    net: Any, heads: dict[str, nn.Module], rows: list[dict[str, Any]], reward: float, bf16: bool
) -> Tensor:
    ids = pad_sequence([torch.tensor(row["ids"]) for row in rows], batch_first=True)
    mask = pad_sequence([torch.ones(len(row["ids"])) for row in rows], batch_first=True)
    acting = [torch.tensor(row["is_answer"][1:]).nonzero()[:, 0] for row in rows]
    positions = pad_sequence(acting, batch_first=True)
    real = pad_sequence([torch.ones(len(p)) for p in acting], batch_first=True)
    each = torch.arange(len(rows))[:, None]
    actions, going_on = ids[each, positions + 1], F.pad(real[:, 1:], (0, 1))
    rewards = (real - going_on) * reward * (1 - 2 * (each % 2))  # chosen, rejected, chosen, ...

    def taken(x: Tensor) -> Tensor:
        return x.gather(2, actions[..., None])[..., 0].float()

    def cross_entropy(x: Tensor) -> Tensor:
        return F.cross_entropy(x.flatten(0, 1), actions.flatten(), reduction="none").view_as(real)

    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        output = net(input_ids=ids, attention_mask=mask, output_hidden_states=True, use_cache=False)
        hidden = output.hidden_states[-1][each, positions]
        qs, v = [heads[f"q.{k}"](hidden) for k in (0, 1)], heads["v"](hidden)[..., 0].float()
        with torch.no_grad():
            target = torch.minimum(*(taken(heads[f"target_q.{k}"](hidden)) for k in (0, 1)))
        wanted = rewards + GAMMA * F.pad(v.detach()[:, 1:], (0, 1)) * going_on
        loss = torch.where(target >= v, TAU, 1 - TAU) * (target - v) ** 2
        loss = loss + cross_entropy(output.logits[each, positions])
        for q in qs:
            loss = loss + (taken(q) - wanted) ** 2 + CQL_SCALE * cross_entropy(q)
    return (loss * real).sum() / real.sum()


def main(dtype: str, start: str, batches: str, size: str, rate: str, output: str) -> None:
    with open(batches, encoding="utf-8") as file:
        pairs = [json.loads(line)["sequences"] for line in file]
    net, stored = (
        AutoModelForCausalLM.from_pretrained(start),
        load_file(f"{start}/heads.safetensors"),
    )
    heads = {
        name: read_head(stored, name) for name in ("v", "q.0", "q.1", "target_q.0", "target_q.1")
    }
    del stored
    trained = [
        p for module in (net, heads["v"], heads["q.0"], heads["q.1"]) for p in module.parameters()
    ]
    optimizer = torch.optim.AdamW(trained, lr=float(rate), weight_decay=0, fused=True)

    Path(output).mkdir(parents=True, exist_ok=True)
    with open(f"{output}/metrics.jsonl", "w", encoding="utf-8") as log:
        for step, first in enumerate(range(0, len(pairs), int(size)), 1):
            began = time.perf_counter()
            rows = [row for pair in pairs[first : first + int(size)] for row in pair]
            # The rewards are ±1, standardised over many pairs.
            loss = loss_of(net, heads, rows, reward=1.0, bf16=dtype == "bfloat16")
            loss.backward()
            norm = nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            for k in (0, 1):
                both = (heads[f"target_q.{k}"].parameters(), heads[f"q.{k}"].parameters())
                for target, online in zip(*both, strict=True):
                    target.data.lerp_(online.data, ALPHA)
            row = {"step": step, "loss": loss.item(), "grad_norm": norm.item()}
            log.write(json.dumps(row | {"step_time": time.perf_counter() - began}) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
