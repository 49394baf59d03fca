"""From flags to a `RewardModel`: a new one to train, a trained one to score with, or a critic."""

from typing import Any

import torch
from torch import Tensor

from rlhf.batch import Example, Sequence
from rlhf.fast.layers import replace_slow_layers
from rlhf.flags.groups import ModelFlags, TuningFlags
from rlhf.messages import UserError, notice
from rlhf.model import Critic, Policy
from rlhf.pretrained import load
from rlhf.pretrained.adapters import stored_labels
from rlhf.pretrained.loaded import LoadedModel
from rlhf.pretrained.source import Source
from rlhf.reward import EncoderBatch, RewardModel


class Seq2SeqRewardModel(RewardModel):
    """T5 and BART read the score at the last EOS, and refuse a batch whose rows differ in their
    number of EOS tokens. So each sequence ends with one, and runs alone."""

    def collate(self, examples: list[Example], include_prompt: bool = False) -> Any:
        eos, batches = self.net.config.eos_token_id, []
        sequences = [sequence for example in examples for sequence in example.sequences]
        for sequence in sequences or [Sequence([eos], [False])]:  # an idle rank runs a dummy
            ids = sequence.ids if sequence.ids[-1] == eos else [*sequence.ids, eos]
            batches.append(super().collate([Example([Sequence.join(ids, [])])]))
        return EncoderBatch(examples, batches)

    def forward(self, batch: Any) -> Tensor:
        return torch.cat(list(map(super().forward, batch.inputs)))[: batch.n_sequences]


def new_reward_model(args: TuningFlags, tokenizer: Any, form: str) -> RewardModel:
    """Any causal or encoder model, with a head of one output, ready to train.

    Like every loader here, it seeds torch's generator with `args.seed`.
    """
    source = Source.of(args)
    loaded, new = load.load_net(args, source, tokenizer, classifier=True, new_head=True)
    load.choose_trained(loaded, args, source, new)
    # Saved with the model, these make plain transformers pool and cut as training did.
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    loaded.net.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    tokenizer.model_max_length = args.max_length or tokenizer.model_max_length
    model = as_reward_model(loaded, args, tokenizer, form)
    if wider := load.flags_if_inexact(model, args, tokenizer):
        del model, loaded
        return new_reward_model(wider, tokenizer, form)
    return model


def load_reward_model(args: ModelFlags, source: Source, tokenizer: Any, form: str) -> RewardModel:
    """A trained classifier, frozen."""
    loaded, _ = load.load_net(args, source, tokenizer, classifier=True)
    if source.adapter:  # it has no config of its own to hold the pad id
        loaded.net.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    loaded.net.requires_grad_(False)
    model = as_reward_model(loaded, args, tokenizer, form)
    if wider := load.flags_if_inexact(model, args, tokenizer):
        del model, loaded
        return load_reward_model(wider, source, tokenizer, form)
    return model


def has_reward_head(source: Source) -> bool:
    config = source.config()
    is_classifier = "Classification" in str(config.architectures)
    return stored_labels(source) == 1 or (is_classifier and config.num_labels == 1)


def load_critic(args: TuningFlags, name: str, like: Policy) -> Critic:
    """A value network for the policy `like`, ready to train, from a reward or language model."""
    model = new_reward_model(*load.second_model(args, name, like, TuningFlags), "text")
    if not model.causal or len(model.net.get_input_embeddings().weight) < like.vocab_size:
        raise UserError(f"{name} cannot be a critic. Give a causal model with the policy's tokens.")
    critic = Critic(model.net, model.dtype)
    critic.packed, critic.window, critic.packing = model.packed, model.window, model.packing
    critic.split, critic.outputs_at, critic.loaded = model.split, model.outputs_at, model.loaded
    if not has_reward_head(Source.find(args, name)):  # like `ValueHead`, a new head starts at zero
        torch.nn.init.zeros_(critic.net.score.weight)
    return critic


def as_reward_model(
    loaded: LoadedModel, args: ModelFlags, tokenizer: Any, form: str
) -> RewardModel:
    segments = form == "pair" and 1 in tokenizer("a", "b").get("token_type_ids", [])
    net, device = loaded.net, load.choose_device(args)
    kind = Seq2SeqRewardModel if net.config.is_encoder_decoder else RewardModel
    model = kind(net, load.choose_dtype(args, device), segments)
    model.loaded = loaded
    if not model.causal and getattr(net.config, "summary_type", None) in ("last", "mean"):
        raise UserError(
            f"{type(net).__name__} pools over the end of each row, where we pad, so a score would "
            "depend on its batch. Give a reward model of another family."
        )
    load.place(model, device)
    replace_slow_layers(model)
    trains = any(parameter.requires_grad for parameter in net.parameters())
    compiled = trains and isinstance(args, TuningFlags) and args.compile
    if model.causal:
        load.pack(model, compiled)
    elif compiled:
        notice(f"{type(net).__name__} is an encoder, so --compile has no effect")
    return model
