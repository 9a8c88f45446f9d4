"""What a running kernel has: threads, a scheduler and memory."""
