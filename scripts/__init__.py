"""Scripts behind the manual's figures, and for maintenance. Run each from the checkout: python -m scripts.NAME."""
