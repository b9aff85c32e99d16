"""The original Transformer, for translation."""
