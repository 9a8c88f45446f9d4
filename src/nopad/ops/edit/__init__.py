"""Edit distance."""
