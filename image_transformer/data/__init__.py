"""Images from wherever a researcher keeps them, as splits of uint8 arrays."""
