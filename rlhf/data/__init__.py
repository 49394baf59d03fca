"""From a user's files to batches of tokens, one stage a file:

sources → formats → layouts (turns, nested) → templates (rewrites) → tokens or
reward_inputs (cuts) → store → dataset

Before those, `settle` fits the flags to the model, and `setup` chooses the template.
"""

from rlhf.data.dataset import Data, load_data
from rlhf.data.tokens import Prompt

__all__ = ["Data", "Prompt", "load_data"]
