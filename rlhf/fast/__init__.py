"""Speed-ups, which the loader installs on a model. None changes what is computed. Internal."""
