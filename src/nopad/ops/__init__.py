"""The operators, a folder per family."""
