"""Images from wherever a researcher keeps them, as splits of uint8 arrays.

A reader (photos, folders, arrays, cifar, tfds) describes each split as a Source. `preparing` brings a Source to
one shape, once, and `loading` puts the splits together as a Dataset.
"""
