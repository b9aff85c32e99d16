"""Training image models: one experiment, from another's weights, or a sweep of many."""
