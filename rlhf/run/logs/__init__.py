"""What a run records and prints: metrics, samples, rollouts and its summary."""
