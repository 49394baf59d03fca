"""Speed, memory and evidence of learning. See docs/benchmarks.md."""
