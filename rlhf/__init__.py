"""What the training scripts act on. Start with `losses.py`; `data/` and `run/` are plumbing."""
