"""What `nopad convert` writes."""
