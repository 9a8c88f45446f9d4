"""All that makes torch's tools see nopad."""
