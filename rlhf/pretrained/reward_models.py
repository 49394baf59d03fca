"""From flags to a `RewardModel`: a new one to train, a trained one to score with, or a critic."""

from typing import Any

from safetensors.torch import load_file

from rlhf.flags.groups import ModelFlags, TuningFlags
from rlhf.messages import UserError, notice
from rlhf.model import Critic, Policy
from rlhf.pretrained import adapters
from rlhf.pretrained.load import (
    choose_device,
    choose_dtype,
    choose_trained,
    flags_for,
    grow_vocabulary,
    pack,
    place,
    read_net,
    refuse_missing,
    refuse_other_vocabulary,
)
from rlhf.pretrained.source import Source
from rlhf.reward import RewardModel


def new_reward_model(args: TuningFlags, tokenizer: Any, form: str) -> RewardModel:
    """Any causal or encoder model, with a head of one output, ready to train."""
    source = Source.of(args)
    net, missing = read_net(args, source, True, num_labels=1, ignore_mismatched_sizes=True)
    grown = grow_vocabulary(net, tokenizer)
    head = [n for n, m in net.named_children() if m is not net.base_model and list(m.parameters())]
    if lacking := sorted({n.rpartition(".")[0] for n in missing if not n.startswith(tuple(head))}):
        notice(f"{source.base} has no weights for {', '.join(lacking[:4])}, which start at random")
    head += lacking
    if source.adapter:
        adapters.load_adapter(net, source, also_train=head)
    choose_trained(net, args, source, grown + head)
    # Saved with the model, these make plain transformers pool and cut as training did.
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    net.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    tokenizer.model_max_length = args.max_length
    return as_reward_model(net, args, tokenizer, form, args.max_length)


def load_reward_model(
    args: ModelFlags, source: Source, tokenizer: Any, form: str, max_length: int
) -> RewardModel:
    """A trained classifier, frozen."""
    labels = stored_labels(source) if source.adapter else 0
    options = {"num_labels": labels, "ignore_mismatched_sizes": True} if labels else {}
    net, missing = read_net(args, source, True, **options)
    if source.adapter:
        grow_vocabulary(net, tokenizer)
        adapters.load_adapter(net, source)
        net.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    refuse_missing(net, source, missing, "Give a reward model, such as train_reward.py makes.")
    return as_reward_model(net.requires_grad_(False), args, tokenizer, form, max_length)


def load_critic(args: TuningFlags, name: str, like: Policy) -> Critic:
    """A value network for the policy `like`, ready to train, from a reward or language model."""
    tokenizer = Source.find(args, name).tokenizer()
    refuse_other_vocabulary(args, name, tokenizer)
    model = new_reward_model(flags_for(args, name, like, TuningFlags), tokenizer, "text")
    if not model.causal or len(model.net.get_input_embeddings().weight) < like.vocab_size:
        raise UserError(f"{name} cannot be a critic. Give a causal model with the policy's tokens.")
    critic = Critic(model.net, model.dtype)
    critic.packed, critic.window = model.packed, model.window
    return critic


def as_reward_model(
    net: Any, args: ModelFlags, tokenizer: Any, form: str, max_length: int | None
) -> RewardModel:
    segments = form == "pair" and 1 in tokenizer("a", "b").get("token_type_ids", [])
    device = choose_device(args)
    model = RewardModel(net, choose_dtype(args, device), segments)
    place(model, device)
    if model.causal:
        pack(model, max_length)
    return model


def stored_labels(source: Source) -> int:
    """An adapter's config does not say how many labels its head has; the head's shape does."""
    stored = load_file(path) if (path := source.file(adapters.WEIGHTS)) else {}
    heads = ("score.weight", ".classifier.weight", "classifier.out_proj.weight")
    return next((len(x) for key, x in stored.items() if key.endswith(heads)), 0)
