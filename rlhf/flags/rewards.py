"""The flags that name a reward: a model, functions, or a weighted sum of them."""

import math
from dataclasses import dataclass
from pathlib import Path

from rlhf.flags.base import Flags, Function, flag, function_name
from rlhf.messages import UserError

MODEL_PART = "model"  # the reward model's name in a combined reward


# fmt: off
@dataclass
class ScoringFlags(Flags):
    """reward"""

    reward_model_name_or_path: str | None = flag(None, "a sequence classifier that scores sampled "
                                                 "answers", model=True)
    reward_label: str | None = flag(None, "the label to score, if the classifier has several")
    reward_as_probability: bool = flag(False, "score the label's probability, not its log-odds")
    reward_input: str | None = flag(None, "the reward model's input format. Default: as it was "
                                    "trained here; else chat if it has a template, pair for an "
                                    "encoder, or text",
                                    choices=["pair", "text", "completion", "chat"])
    reward_fn: Function | list[Function] | None = flag(None, "FILE.py:NAME of fn(prompts, "
                                                       "completions, **columns), which scores "
                                                       "sampled answers. Several are summed",
                                                       path=True, repeatable=True)
    reward_over_reference: bool = flag(False, "subtract the score of the answer that the data "
                                       "gives for the same prompt")
    reward_weights: list[str] = flag([], "NAME=WEIGHT for a part of the reward. NAME is a "
                                     "function's name, or the word model. The default weight is 1; "
                                     "at 0, that part is only logged", commas=True, repeatable=True)

    @property
    def has_reward(self) -> bool:
        return bool(self.reward_fn or self.reward_model_name_or_path)

    def reward_functions(self) -> dict[str, Function]:
        """Each function under the name that logs it: NAME; or, if that is taken, FILE.NAME or,
        for a function given from Python, NAME.POSITION."""
        given = self.reward_fn if isinstance(self.reward_fn, list) else [self.reward_fn]
        specs = [spec for spec in given if spec]
        places = [function_name(spec).rpartition(":") for spec in specs]
        taken = [name for _, _, name in places]
        taken += [MODEL_PART] if self.reward_model_name_or_path else []
        functions = {}
        for position, (spec, (file, _, name)) in enumerate(zip(specs, places, strict=True), 1):
            if taken.count(name) > 1:
                name = f"{Path(file).stem}.{name}" if file else f"{name}.{position}"
            functions[name] = spec
        if len(functions) < len(specs):
            raise UserError(f"--reward_fn {' '.join(map(function_name, specs))}: two have the same "
                            "file and function name. Drop or rename one; to weigh it more, use "
                            "--reward_weights.")
        return functions

    def weights_by_name(self) -> dict[str, float]:
        """The weight of every part of the reward."""
        names = [*self.reward_functions(), *[MODEL_PART] * bool(self.reward_model_name_or_path)]
        weights: dict[str, float] = {}
        for pair in self.reward_weights:
            name, _, number = (part.strip() for part in pair.partition("="))
            try:
                weight = float(number)
            except ValueError:
                weight = math.nan
            if name not in names or name in weights or not math.isfinite(weight):
                raise UserError(f"--reward_weights {pair}: write NAME=NUMBER, once for each name. "
                                f"The reward's names are: {', '.join(names) or 'none'}.")
            weights[name] = weight
        return dict.fromkeys(names, 1.0) | weights

    def check(self) -> None:
        super().check()
        self.weights_by_name()
        for name in ("reward_label", "reward_as_probability", "reward_input"):
            if getattr(self, name) and not self.reward_model_name_or_path:
                raise UserError(f"--{name} needs --reward_model_name_or_path. Add it, or drop it.")
# fmt: on
