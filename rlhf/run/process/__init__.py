"""The process and its ranks: starting, joining, signals, and checks that the ranks agree."""
