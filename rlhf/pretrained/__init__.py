"""Models on disk and on the hub: finding, loading and saving them, and LoRA adapters' files."""
