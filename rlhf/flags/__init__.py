"""Settings: the flags that all scripts share, and the parser that fills a dataclass of them."""

from rlhf.flags.base import flag
from rlhf.flags.groups import GenerativeFlags, InferenceFlags, TrainingFlags
from rlhf.flags.parser import parse
from rlhf.flags.rollouts import RolloutFlags

__all__ = ["GenerativeFlags", "InferenceFlags", "RolloutFlags", "TrainingFlags", "flag", "parse"]
