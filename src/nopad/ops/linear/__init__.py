"""Products with fixed weights."""
