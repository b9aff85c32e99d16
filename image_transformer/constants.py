"""What the commands must know before JAX is imported."""

UPSCALING_TEMPERATURE = 0.7  # the default, which is the best of those in docs/results.md
VERSION = "0.1.0"
