"""The Image Transformer: autoregressive image models with exact likelihoods.

>>> run = load("runs/quickstart")
>>> run.bits(run.sample(16, temperature=0.9)).mean()
"""

import lazy_loader

# The names are in __init__.pyi. Each is imported when first used, since JAX takes seconds that `--help` should not.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
