"""Back-off n-gram models, and their ARPA and KenLM files."""
