"""CSR and row-sparse arrays, and the callers' types for them."""
