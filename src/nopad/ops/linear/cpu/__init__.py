"""A matrix is packed once. Blocks of rows pass it, and all else is done while they are in cache."""
