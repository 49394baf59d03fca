"""The reward that the flags name: functions, a classifier or their sum, divided over the ranks."""

import copy
import inspect
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from rlhf.data import Data, Prompt
from rlhf.data.sources import load_function
from rlhf.flags.rewards import MODEL_PART
from rlhf.generate import Completion
from rlhf.messages import UserError, notice
from rlhf.run.classifier import Classifier, RewardArgs, check_label
from rlhf.run.process import active
from rlhf.run.process.ranks import spread
from rlhf.run.reward_functions import Scorer, check_columns, function_scorer
from rlhf.run.samples import Sample, raw_text, whole_answer

RAW = "raw_completions"
ENOUGH_PROMPTS = 32  # to tell whether most go unjudged


@dataclass
class Judgement:
    parts: dict[str, float | None]  # unweighted; None where a function has passed
    was_cut: bool  # to fit the reward model


def check_reward(args: RewardArgs, prompts: Callable[[], Iterable[Prompt]]) -> None:
    """Find what mistakes can be found before any weights load."""
    for spec in args.reward_functions().values():
        check_columns(load_function(spec, "--reward_fn"), prompts())
    if args.reward_model_name_or_path:
        check_label(args, args.reward_model_name_or_path)


class Reward:
    def __init__(
        self, args: RewardArgs, data: Data | None = None, *, tokenizer: Any = None
    ) -> None:
        """Outside a run, give the policy's `tokenizer` in place of `data`."""
        self.args, self.tokenizer = args, data.tokenizer if data else tokenizer
        specs, self.weights = args.reward_functions(), args.weights_by_name()
        functions = {name: load_function(spec, "--reward_fn") for name, spec in specs.items()}
        blind = [
            name for name, f in functions.items() if RAW not in inspect.signature(f).parameters
        ]
        self.wants_raw = len(blind) < len(functions)
        self.is_sum = len(self.weights) > 1 or bool(args.reward_weights)
        self.scorers: dict[str, Scorer] = {
            name: function_scorer(function) for name, function in functions.items()
        }
        self.classifier, self.said_cut = None, False
        self.judged: Counter[bool] = Counter()  # prompts, by whether any of their answers was
        if model := args.reward_model_name_or_path:
            resident = data is None or data.kind == "prompts"
            self.classifier = self.scorers[MODEL_PART] = Classifier(args, model, resident)
        tags = [stop for stop in args.stop_sequences if "/" in stop]  # as closing tags have
        if tags and blind:
            notice(f"`completions` end before {tags[0]}. To see it, {blind[0]} must name `{RAW}`.")

    def __call__(self, samples: list[Sample]) -> list[Any]:
        """Each sample's score, on every rank; None for each if the flags name no reward.

        It also fills in each sample's `reward_parts` and `reward_gaps`, for the logs.
        """
        if not self.scorers:
            return [None] * len(samples)
        judgements = self.over_ranks(samples)
        for sample, judgement in zip(samples, judgements, strict=True):
            parts = judgement.parts.items()
            sample.reward_parts = {name: x for name, x in parts if x is not None and self.is_sum}
            sample.reward_gaps = [f"{name}/none" for name, x in parts if x is None]
            sample.reward_gaps += [f"{MODEL_PART}/cut"] if judgement.was_cut else []
        if (cut := sum(x.was_cut for x in judgements)) and self.classifier and not self.said_cut:
            self.said_cut = True
            notice(
                f"{cut} of {len(samples)} texts were cut to the {self.classifier.limit} tokens "
                f"that the reward model reads. `reward/{MODEL_PART}/cut` logs their share."
            )
        return self.totals([sample.prompt for sample in samples], judgements)

    def over_ranks(self, samples: list[Sample]) -> list[Judgement]:
        """If scoring fails on any rank, the run saves its finished steps, and all ranks raise.

        A signal does the same. Scoring might hang, or a checker that Ctrl-C has killed might give
        a false 0, so the step is dropped and not finished.
        """

        def work(own: range) -> list[Judgement]:
            with active.interruptible():
                return self.judge([samples[i] for i in own])

        with active.saving_after_errors():
            return spread(work, len(samples))

    def judge(self, samples: list[Sample]) -> list[Judgement]:
        prompts = [self.with_facts(s.prompts[-1], s.completion, s.prompt) for s in samples]
        judgements = self.judge_texts(prompts, list(map(self.answer_of, samples)))
        if not self.args.reward_over_reference:
            return judgements
        references = [prompt.reference for prompt in prompts if prompt.reference is not None]
        if len(references) < len(prompts):
            raise UserError("--reward_over_reference needs an answer in every row. Drop the flag.")
        firsts = [sample.prompt for sample in samples]
        answers = [prompt.prefill + text for prompt, text in zip(firsts, references, strict=True)]
        baselines = self.judge_texts(
            list(map(self.with_facts, firsts, references, firsts)), answers
        )
        for judgement, baseline in zip(judgements, baselines, strict=True):
            judgement.was_cut |= baseline.was_cut
            for name, x in judgement.parts.items():
                base = baseline.parts[name]
                judgement.parts[name] = None if x is None or base is None else x - base
        return judgements

    def answer_of(self, sample: Sample) -> str:
        prompt, completion = sample.prompts[-1], sample.completion
        if self.tokenizer is None:
            return prompt.prefill + completion.text
        return whole_answer(self.tokenizer, prompt, completion, self.args.stop_sequences)

    def judge_texts(self, prompts: list[Prompt], texts: list[str]) -> list[Judgement]:
        # Each scorer gets a list of its own, which it may change.
        columns = {name: scorer(prompts, list(texts)) for name, scorer in self.scorers.items()}
        was_cut = self.classifier.was_cut if self.classifier else [False] * len(texts)
        return [
            Judgement({name: column[i] for name, column in columns.items()}, cut)
            for i, cut in enumerate(was_cut)
        ]

    def totals(self, prompts: list[Prompt], judgements: list[Judgement]) -> list[float]:
        """Weighted sums, in which a None makes an answer neither better nor worse than its rivals.

        It stands for that part's mean over the other answers to the prompt, or for 0 without any.
        If no reward judges any answer to a prompt, they get the mean score of the other prompts.
        """
        scored: dict[tuple[str, str], list[float]] = defaultdict(list)
        for prompt, judgement in zip(prompts, judgements, strict=True):
            for name, x in judgement.parts.items():
                scored[prompt.key, name] += [] if x is None else [x]
        counted = [name for name, weight in self.weights.items() if weight] or [*self.weights]
        is_judged = {p.key: any(scored[p.key, name] for name in counted) for p in prompts}
        self.count_unjudged(prompts, is_judged)

        def value(prompt: Prompt, name: str, x: float | None) -> float:
            return statistics.fmean(scored[prompt.key, name] or [0]) if x is None else x

        sums = [
            sum(self.weights[name] * value(prompt, name, x) for name, x in judgement.parts.items())
            for prompt, judgement in zip(prompts, judgements, strict=True)
        ]
        pairs = [(x, is_judged[prompt.key]) for x, prompt in zip(sums, prompts, strict=True)]
        mean = statistics.fmean([x for x, judged in pairs if judged] or [0])
        return [x if judged else mean for x, judged in pairs]

    def count_unjudged(self, prompts: list[Prompt], is_judged: dict[str, bool]) -> None:
        """A few such prompts are left out of learning. If most are, the reward is at fault."""
        is_first = not self.judged[False]
        self.judged.update(is_judged.values())
        if all(is_judged.values()):
            return
        example = next(prompt for prompt in prompts if not is_judged[prompt.key]).text[-100:]
        what = f"no reward judges the answers to {self.judged[False]} of {self.judged.total()}"
        what += f" prompts, such as {example!r}: each with a weight returned None."
        # A resumed run has judged prompts before, so one batch says little.
        is_new = not (run := active.get()) or run.progress.start != "resumed"
        is_sure = self.judged.total() >= ENOUGH_PROMPTS or (is_new and not self.judged[True])
        if is_sure and self.judged[False] > self.judged[True]:
            raise UserError(f"{what} Let one of them score such rows, or remove the rows.")
        if is_first:
            notice(f"{what} They get the mean score, and `reward/NAME/none` counts them.")

    def with_facts(self, prompt: Prompt, completion: Completion | str, first: Prompt) -> Prompt:
        """The prompt, with all that a function may ask for. `first` opened the conversation."""
        facts: dict[str, Any] = {"prompts": first.question, "messages": copy.deepcopy(prompt.turns)}
        facts["step"] = run.step if (run := active.get()) else 0
        if isinstance(completion, str):  # the row's own answer
            facts |= {RAW: completion, "ended": True}
            if self.tokenizer:
                facts["completion_ids"] = self.tokenizer.encode(
                    completion, add_special_tokens=False
                )
        else:
            facts |= {"completion_ids": list(completion.ids), "ended": completion.ended}
            if self.wants_raw:
                facts[RAW] = raw_text(self.tokenizer, prompt, completion, self.args.stop_sequences)
        return replace(prompt, on_request=facts)
