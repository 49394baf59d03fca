"""A released path, kept for old programs."""

from rlhf.logprobs import fused_logprobs

uniform_logprobs = fused_logprobs
