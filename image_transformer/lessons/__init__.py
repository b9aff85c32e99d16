"""Attention from first principles: the workings of the notebook of that name."""
