"""The Music Transformer (Huang et al. 2018), built from the package's transformer, trainer and decoding loop."""
