"""Measuring a trained model: its score, a proof of that, its samples and its speed."""
