"""MXNet's parameters and graphs."""
