"""Scoring with the reward model that the flags name."""

from typing import Any

import torch

from rlhf.data import Prompt
from rlhf.data.layouts import Skip
from rlhf.data.reward_inputs import RewardEncoder, default_form
from rlhf.ddp import split
from rlhf.fast.memory import scoring_budget
from rlhf.flags.groups import GenerativeFlags, InferenceFlags
from rlhf.messages import UserError, progress
from rlhf.pretrained import load_reward_model
from rlhf.pretrained.source import Source, position_limit
from rlhf.reward import label_score

RewardArgs = GenerativeFlags | InferenceFlags


def find_label(config: Any, name: str | None) -> int:
    labels = {str(label).lower(): int(index) for index, label in config.id2label.items()}
    if name is None and len(labels) == 1:
        return 0
    if name is None or name.lower() not in labels:
        listed = ", ".join(map(str, config.id2label.values()))
        absent = "" if name is None else f", and not {name}"
        raise UserError(
            f"the reward model's labels are {listed}{absent}. Choose one with --reward_label."
        )
    return labels[name.lower()]


def check_label(args: RewardArgs, name: str) -> None:
    """Before any weights load. With an adapter, or unnamed labels, only the weights can tell."""
    source = Source.find(args, name)
    config = source.config()
    is_known = not source.adapter and "LABEL_1" not in config.id2label.values()
    if is_known and "ForSequenceClassification" in str(config.architectures):
        find_label(config, args.reward_label)


class Classifier:
    def __init__(self, args: RewardArgs, name: str, resident: bool) -> None:
        """Unless `resident`, the model leaves the device between calls."""
        self.args, self.name, source = args, name, Source.find(args, name)
        config, tokenizer, usage = source.config(), source.tokenizer(), source.usage()
        form = args.reward_input or default_form(tokenizer, usage, bool(tokenizer.chat_template))
        if form == "chat" and not tokenizer.chat_template:
            raise UserError(f"{name} has no chat template. Choose another --reward_input.")
        self.limit = min(position_limit(config, tokenizer), tokenizer.model_max_length)
        self.reader = RewardEncoder.for_scoring(args, tokenizer, usage, form, self.limit)
        self.model = load_reward_model(args, source, tokenizer, form)
        self.label = find_label(self.model.net.config, args.reward_label)
        self.problem_type = self.model.net.config.problem_type
        if self.problem_type == "regression" and args.reward_as_probability:
            raise UserError(
                f"{name} has a regression head, whose outputs are not probabilities. "
                "Drop --reward_as_probability."
            )
        self.device = self.model.device
        stays = resident or args.load_in_8bit or args.load_in_4bit
        self.idle_device = self.device if stays else "cpu"
        self.model.to(self.idle_device)
        self.was_cut: list[bool] = []  # for each text of the last call

    @torch.no_grad()
    def __call__(self, prompts: list[Prompt], completions: list[str]) -> list[float]:
        name, model = self.name, self.model
        try:
            items = [self.reader.completion(*x) for x in zip(prompts, completions, strict=True)]
        except Skip as reason:
            raise UserError(
                f"{name} cannot score a sample: {reason}. Try --reward_input text."
            ) from None
        examples, self.was_cut = [x.example for x in items], [x.was_cut for x in items]
        model.to(self.device)
        parts = progress(split(examples, scoring_budget(model)), "scoring")
        logits = [model(model.collate(part)) for part in parts]
        model.to(self.idle_device)
        as_probability = self.args.reward_as_probability
        scores = label_score(torch.cat(logits), self.label, as_probability, self.problem_type)
        if not scores.isfinite().all():
            raise UserError(f"{name} gave a score that is not finite. Try --torch_dtype float32.")
        return scores.tolist()
