"""What the commands must know before JAX is imported."""

UPSCALING_TEMPERATURE = 0.7  # the default, above which small models speckle
FEATURES, FEATURE_SIDE = "facebook/dinov2-small", 112  # in which sample quality is measured
QUALITY_SAMPLES, REFERENCE_IMAGES = 500, 3000
VERSION = "0.2.0"
