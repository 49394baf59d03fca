"""What older runs stored, converted as it is read. Other code sees only today's form.

The rules by which they read their rows are in data/old_rules.py.
"""

from typing import Any

Record = dict[str, Any]
DATA_VERSION = 4  # of the rules that decide which tokens a run trains on, and which it holds out
NOT_FLAGS = ("script", "run", "versions")  # the other entries of args.json


def upgrade(record: Record) -> Record:
    """A run's record, from its state.json or args.json, with all that today's would hold.

    Under "implied" it also has the values in effect before each newer flag existed.
    """
    settings = dict(record.get("settings", {}))
    step = record.get("step", 0)
    counts = {"evaluated_step": step, "updates": step, "not_finite": 0}
    record = counts | settings.get("run", {}) | record
    # The data version was first the format's, and then a flag.
    version = settings.pop("data_version", record.get("data_version", record.get("format", 1)))
    return record | {
        "settings": {name: x for name, x in settings.items() if name not in NOT_FLAGS},
        "implied": implied_settings(record.get("kind"), settings),
        "data_version": version,
    }


def implied_settings(kind: str | None, settings: Record) -> Record:
    by_kind: dict[str | None, Record] = {
        "pairs": {"nll_weight": 0.0},  # DPO
        "prompts": {
            "max_step_kl": 0.0,
            "group_size": 1,  # PPO
            "init_kl_coef": 0.03,
            "standardize_rewards": False,
            "whiten_advantages": not settings.get("standardize_rewards"),
            "adap_kl_ctrl": False,  # GRPO
            "drop_tied_groups": False,
        },
        "rewarded": {  # ILQL
            "head_width": 0,
            "freeze_model": False,
            "lam": 0.0,
            "shared_q_head": False,
            "dueling": False,
            "entropy_scaling": all(map(settings.get, ("shared_q_head", "dueling"))),
        },
    }
    return {"max_skipped_percentage": 100.0} | by_kind.get(kind, {})


def upgrade_usage(usage: Record, settings: Record) -> Record:
    """A model's rlhf.json. Older runs left some of how to sample it only in their `settings`."""
    sampling = dict(usage.get("sampling", {}))
    if "temperature" not in sampling:
        sampling |= {name: x for name in ("temperature", "top_p") if (x := settings.get(name))}
    if betas := settings.get("decode_beta"):
        sampling.setdefault("decode_beta", betas[-1])
    return usage | {"sampling": sampling}


def upgrade_kept(things: Record, record: Record, flags: Record) -> None:
    """Convert what `run.keep` has just restored, for a script whose settings are `flags`.

    Before it had --whiten_advantages, PPO held a given κ in the reward's own units, and its running
    mean without --reward_baseline.
    """
    stored = record["settings"]
    if "whiten_advantages" in flags.keys() - stored.keys() and {"kl", "scale"} <= things.keys():
        scale = things["scale"]
        scale.mean = (scale.mean if scale.count else 0.0) + stored["reward_baseline"]
        if stored["init_kl_coef"] is not None:
            things["kl"].coef /= scale.spread or 1


def format_1_optimizer(names: list[str]) -> Record:
    """The header that such a file lacks. It has only AdamW's tensors, each named WEIGHT:KEY."""
    state: Record = {}
    for entry in names:
        weight, key = entry.rsplit(":", 1)
        state.setdefault(weight, {})[key] = {"$tensor": entry}
    return {"type": "AdamW", "groups": None, "state": state}
