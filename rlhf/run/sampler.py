"""Sampling from the policy, divided over the ranks. Every rank gets all the samples."""

from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from rlhf.batch import Example, Sequence
from rlhf.data import Data, Prompt
from rlhf.flags.groups import GenerativeFlags, SamplingFlags
from rlhf.generate import Completion, Sampling, Steer, generate
from rlhf.messages import progress
from rlhf.model import Policy
from rlhf.run.ranks import spread


@dataclass
class Sample:
    prompt: Prompt
    completion: Completion
    reward: Any = None  # a float, where the code that made the sample has scored it
    tags: dict[str, float] = field(default_factory=dict)
    _: KW_ONLY
    reward_parts: dict[str, float] = field(default_factory=dict)  # of a combined reward, unweighted
    reward_gaps: list[str] = field(default_factory=list)  # NAME/none for a None, and model/cut

    def as_example(self) -> Example:
        """The sampled ids themselves: encoding the text again could give others."""
        return Example([Sequence.join(self.prompt.ids, self.completion.ids)])


def sampling_of(args: SamplingFlags, end_ids: list[int]) -> Sampling:
    shape = (args.temperature, args.top_k, args.top_p)
    return Sampling(args.max_new_tokens, end_ids, *shape, args.stop_sequences)


class PolicySampler:
    def __init__(self, args: GenerativeFlags, data: Data, policy: Policy) -> None:
        self.args, self.policy, self.tokenizer = args, policy, data.tokenizer
        own = policy.net.generation_config.eos_token_id
        ends = [*data.end_ids, *(own if isinstance(own, list) else [own])]
        self.sampling = sampling_of(args, [i for i in dict.fromkeys(ends) if i is not None])
        self.calls: dict[int, int] = {}  # step → the number of calls so far

    def __call__(
        self,
        prompts: list[Prompt],
        step: int = 0,
        steer: Steer | None = None,
        tags: dict[str, float] | None = None,
        *,
        draw: int | None = None,
    ) -> list[Sample]:
        """A sample is a pure function of the weights, the seed, `step`, `draw` and its index.

        Unless given, `draw` counts a step's calls, so each has new random numbers. Evaluations
        leave `step` at 0, where `draw` stays 0, so that they differ only by the weights.
        Step 0 also samples at `--eval_temperature`, if that is set.
        """
        sampling = self.sampling
        if step == 0 and self.args.eval_temperature is not None:
            sampling = replace(sampling, temperature=self.args.eval_temperature)
        if draw is None:
            draw = self.calls.get(step, 0)
            self.calls[step] = draw + (step > 0)

        def work(own: range) -> list[Completion]:
            ids = [prompts[i].ids for i in own]
            seeds = [[self.args.seed, step, i] + ([draw] if draw else []) for i in own]
            inputs = (self.policy, self.tokenizer, ids, seeds, sampling, steer)
            with progress(None, "sampling", total=len(own), disable=step > 0) as bar:
                return generate(*inputs, None, self.args.sampling_batch_size, bar.update)

        completions = spread(work, len(prompts))
        return [Sample(p, c, tags=tags or {}) for p, c in zip(prompts, completions, strict=True)]
