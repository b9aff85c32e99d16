"""Images from wherever a researcher keeps them, as splits of uint8 arrays.

`containers` picks a reader (folders, archives, arrays, parquet, tfds), which describes each split as a Source.
`preparing` brings a Source to one shape, once, and `loading` puts the splits together as a Dataset.

A run records the rules that its data was read by. Those of runs that record none are `legacy` here: only the exact
names of splits count, HEIC files are passed over, each file and split has its own black and white, a hash depends on
the stored channels, and 4% of whole pictures are held out however few there are.
"""
