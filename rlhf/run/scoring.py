"""The reward that the flags name: functions, a classifier or their sum, divided over the ranks."""

import copy
import inspect
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from rlhf.data import Data, Prompt
from rlhf.data.layouts import Skip
from rlhf.data.reward_inputs import RewardEncoder
from rlhf.data.setup import make_encoder
from rlhf.data.sources import load_function
from rlhf.flags.groups import MODEL_PART, GenerativeFlags, InferenceFlags
from rlhf.generate import Completion
from rlhf.messages import UserError, notice, progress
from rlhf.pretrained import load_reward_model
from rlhf.pretrained.source import Source, position_limit
from rlhf.reward import label_score
from rlhf.run import active
from rlhf.run.ranks import spread
from rlhf.run.reward_functions import Scorer, function_scorer
from rlhf.run.sampler import Sample
from rlhf.run.signals import Stopped
from rlhf.text import added_text, answer_text, trim_at_stop

RewardArgs = GenerativeFlags | InferenceFlags
RAW = "raw_completions"


class Score(float):
    """A combined reward, which remembers its parts as they were before weighting."""

    parts: dict[str, float]

    def __sub__(self, other: Any) -> Any:
        if not isinstance(other, Score):
            return float(self) - other
        parts = {k: x - other.parts[k] for k, x in self.parts.items() if k in other.parts}
        return Score.of(float(self) - float(other), parts)

    @staticmethod
    def of(total: float, parts: dict[str, float]) -> "Score":
        score = Score(total)
        score.parts = parts
        return score


class Reward:
    def __init__(
        self, args: RewardArgs, data: Data | None = None, *, tokenizer: Any = None
    ) -> None:
        """Outside a run, give the policy's `tokenizer` in place of `data`."""
        self.args, self.tokenizer = args, data.tokenizer if data else tokenizer
        specs = args.reward_functions()
        functions = {name: load_function(spec, "--reward_fn") for name, spec in specs.items()}
        self.wants_raw = any(RAW in inspect.signature(f).parameters for f in functions.values())
        is_sum = len(args.weights_by_name()) > 1 or bool(args.reward_weights)
        scorers = {name: function_scorer(f, is_sum) for name, f in functions.items()}
        if model := args.reward_model_name_or_path:
            resident = data is None or data.kind == "prompts"
            scorers[MODEL_PART] = classifier_scorer(args, model, resident)
        self.scorer = next(iter(scorers.values()), None)
        if is_sum:
            self.scorer = weighted_sum(scorers, args.weights_by_name())

    def __call__(self, samples: list[Sample]) -> list[Any]:
        """Each sample's score, on every rank; None for each if the flags name no reward.

        A combined reward also fills in each sample's `reward_parts`, for the logs.
        """
        return self.over_ranks(self.score, samples)

    def over_ranks(self, score: Scorer, samples: list[Sample]) -> list[float]:
        """If scoring fails on any rank, the run saves its finished steps, and all ranks raise.

        A signal does the same. Scoring might hang, or a checker that Ctrl-C has killed might give
        a false 0, so the step is dropped and not finished.
        """
        run = active.get()

        def work(own: range) -> list[float]:
            share = [samples[i] for i in own]
            prompts = [self.with_raw(s.prompt, s.completion) for s in share]
            with run.stop_request.interrupting() if run and self.scorer else nullcontext():
                return score(prompts, [s.completion.text for s in share])

        try:
            scores = spread(work, len(samples))
        except Exception as error:
            if run:
                run.save_after_error()
            if isinstance(error, Stopped):
                notice(f"stopped while scoring step {run.step}, which --resume will score again")
                run.close()
                raise SystemExit(128 + error.args[0]) from None
            raise
        for sample, x in zip(samples, scores, strict=True):
            sample.reward_parts = x.parts if isinstance(x, Score) else {}
        return [float(x) if isinstance(x, Score) else x for x in scores]

    def with_raw(self, prompt: Prompt, completion: Completion | str) -> Prompt:
        """The prompt, with all that a function may ask to know of it and of this completion."""
        facts: dict[str, Any] = {"messages": copy.deepcopy(prompt.turns)}
        if isinstance(completion, str):  # the row's own answer
            facts |= {RAW: completion, "ended": True}
            if self.tokenizer:
                facts["completion_ids"] = self.tokenizer.encode(
                    completion, add_special_tokens=False
                )
            return replace(prompt, on_request=facts)
        stops, ids = self.args.stop_sequences, completion.ids
        facts |= {"completion_ids": list(ids), "ended": completion.ended}
        if self.wants_raw:
            _, stopped = answer_text(self.tokenizer, prompt.ids, ids, stops)
            written = ids[:-1] if completion.ended and not stopped else ids  # less the end token
            raw = added_text(self.tokenizer, prompt.ids, written, special=True)
            facts[RAW] = trim_at_stop(raw, stops)
        return replace(prompt, on_request=facts)

    def score(self, prompts: list[Prompt], completions: list[str]) -> list[Any]:
        if self.scorer is None:
            return [None] * len(prompts)
        scores = self.scorer(prompts, completions)
        if not self.args.reward_over_reference:
            return scores
        references = [prompt.reference for prompt in prompts if prompt.reference is not None]
        if len(references) < len(prompts):
            raise UserError("--reward_over_reference needs an answer in every row. Drop the flag.")
        prompts = list(map(self.with_raw, prompts, references))
        return [a - b for a, b in zip(scores, self.scorer(prompts, references), strict=True)]


def weighted_sum(scorers: dict[str, Scorer], weights: dict[str, float]) -> Scorer:
    def score(prompts: list[Prompt], completions: list[str]) -> list[float]:
        # Each gets a list of its own, which it may change.
        columns = [scorer(prompts, list(completions)) for scorer in scorers.values()]
        scores: list[float] = []
        for prompt, *row in zip(prompts, *columns, strict=True):
            parts = {name: x for name, x in zip(scorers, row, strict=True) if x is not None}
            if not parts or (any(weights.values()) and not any(weights[name] for name in parts)):
                raise UserError(
                    f"no reward judges the answer to {prompt.text[-100:]!r}: each with a weight "
                    "returned None. Let one of them score it, or remove the row."
                )
            scores.append(Score.of(sum(weights[name] * x for name, x in parts.items()), parts))
        return scores

    return score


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


def check_reward(args: GenerativeFlags) -> None:
    """Find what mistakes can be found before any weights load."""
    for spec in args.reward_functions().values():
        load_function(spec, "--reward_fn")
    if args.reward_model_name_or_path:
        source = Source.find(args, args.reward_model_name_or_path)
        config = source.config()
        # With an adapter, or with no names for the labels, only the weights can tell.
        is_known = not source.adapter and "LABEL_1" not in config.id2label.values()
        if is_known and "ForSequenceClassification" in str(config.architectures):
            find_label(config, args.reward_label)


def classifier_scorer(args: RewardArgs, name: str, resident: bool) -> Scorer:
    """Unless `resident`, the model leaves the device between calls."""
    source = Source.find(args, name)
    config, tokenizer, usage = source.config(), source.tokenizer(), source.usage()
    own_form = usage.get("reward_input") or ("chat" if tokenizer.chat_template else "pair")
    form = args.reward_input or own_form
    if form == "chat" and not tokenizer.chat_template:
        raise UserError(f"{name} has no chat template. Choose another --reward_input.")
    limit = min(position_limit(config, tokenizer), tokenizer.model_max_length)
    options = usage.get("chat_template_kwargs")
    encoder = make_encoder(tokenizer, "auto", None, limit, limit // 2, options, args.template_date)
    reader = RewardEncoder(encoder, form)
    model = load_reward_model(args, source, tokenizer, form)
    label, device = find_label(model.net.config, args.reward_label), model.device
    idle_device = device if resident or args.load_in_8bit or args.load_in_4bit else "cpu"
    model.to(idle_device)

    @torch.no_grad()
    def score(prompts: list[Prompt], completions: list[str]) -> list[float]:
        try:
            examples = [reader.completion(*pair) for pair in zip(prompts, completions, strict=True)]
        except Skip as reason:
            raise UserError(
                f"{name} cannot score a sample: {reason}. Try --reward_input text."
            ) from None
        model.to(device)
        size = args.sampling_batch_size
        starts = progress(range(0, len(examples), size), "scoring")
        logits = [model(model.collate(examples[i : i + size])) for i in starts]
        model.to(idle_device)
        scores = label_score(torch.cat(logits), label, args.reward_as_probability)
        if not scores.isfinite().all():
            raise UserError(f"{name} gave a score that is not finite. Try --torch_dtype float32.")
        return scores.tolist()

    return score
