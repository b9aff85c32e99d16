"""A trained image model as users hold it."""
