"""Sampling from the policy, divided over the ranks. Every rank gets all the samples."""

from dataclasses import replace

from rlhf.data import Data, Prompt
from rlhf.flags.groups import GenerativeFlags, SamplingFlags
from rlhf.generate import Completion, Sampling, Steer, generate
from rlhf.messages import progress
from rlhf.model import Policy
from rlhf.pretrained.save import stop_at
from rlhf.run.conversations import converse
from rlhf.run.process import active
from rlhf.run.process.ranks import spread
from rlhf.run.samples import Sample


def sampling_of(args: SamplingFlags, end_ids: list[int]) -> Sampling:
    shape = (args.temperature, args.top_k, args.top_p)
    return Sampling(args.max_new_tokens, end_ids, *shape, args.stop_sequences)


class PolicySampler:
    def __init__(self, args: GenerativeFlags, data: Data, policy: Policy) -> None:
        self.args, self.policy, self.tokenizer = args, policy, data.tokenizer
        self.template = data.encoder.chat
        self.sampling = sampling_of(args, stop_at(policy.net, data.end_ids))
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

        def write(ids: list[list[int]], seeds: list[list[int]]) -> list[Completion]:
            inputs = (self.policy, self.tokenizer, ids, seeds, sampling, steer)
            with progress(None, "sampling", total=len(ids), disable=step > 0) as bar:
                return generate(*inputs, None, self.args.sampling_batch_size, bar.update)

        def work(own: range) -> list[Sample]:
            seeds = [[self.args.seed, step, i] + ([draw] if draw else []) for i in own]
            return converse(self.args, self.template, [prompts[i] for i in own], seeds, write)

        with active.saving_after_errors():
            samples = zip(prompts, spread(work, len(prompts)), strict=True)
        return [replace(sample, prompt=prompt, tags=tags or {}) for prompt, sample in samples]
