"""From a user's files to batches of tokens, one stage a file:

sources → formats → layouts (turns, nested) → templates (rewrites) → tokens or
reward_inputs (cuts) → store → dataset

All is internal but the names below, `sources`, `layouts.Columns` and those of `prompts`.
"""

from rlhf.data.dataset import Data, load_data
from rlhf.data.tokens import Prompt

__all__ = ["Data", "Prompt", "load_data"]
