"""A transformer over any sequence, and its decoding loop. Nothing here knows of images."""
