"""An image model is four parts: an order, an embedding, the transformer and a distribution."""
