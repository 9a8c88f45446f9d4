"""From kernel code to machine code, and its cache on disk."""
