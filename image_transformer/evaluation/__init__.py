"""Evaluating a trained model: its score, a proof of that, its properties, its samples and its speed."""
