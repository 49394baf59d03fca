"""From a user's files to batches of tokens, one stage a file:

sources → formats (with decoding) → layouts → templates → tokens (or scoring) → store → dataset
"""

from rlhf.data.dataset import Data, load_data
from rlhf.data.tokens import Prompt

__all__ = ["Data", "Prompt", "load_data"]
