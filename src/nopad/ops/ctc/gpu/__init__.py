"""The CTC operators on a GPU."""
