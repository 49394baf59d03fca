"""`python -m rlhf.merge`: from an adapter to a whole model."""
