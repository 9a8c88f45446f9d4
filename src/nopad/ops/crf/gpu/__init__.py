"""The CRF operators on a GPU."""
