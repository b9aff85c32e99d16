"""Training of any model that has a loss. Nothing here knows of images."""
