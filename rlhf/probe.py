"""A released path, kept for old programs."""

from rlhf.fast.probes import find_transform as find_transform
