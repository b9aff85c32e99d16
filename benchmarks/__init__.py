"""Measurements of speed and memory, run from a checkout. docs/performance.md says how."""
