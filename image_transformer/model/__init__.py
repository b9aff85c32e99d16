"""An image model is an order, an embedding, a transformer and a distribution. Start at image_model.py."""
