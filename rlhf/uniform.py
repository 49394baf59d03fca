"""The first release's name for SFT's form of the fused operation, which every loss now gets."""

from rlhf.logprobs import fused_logprobs as uniform_logprobs

__all__ = ["uniform_logprobs"]
