"""Relative attention over the atoms of a molecule."""
