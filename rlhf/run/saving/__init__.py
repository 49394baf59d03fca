"""The output folder: checkpoints, the final model, and resuming."""
