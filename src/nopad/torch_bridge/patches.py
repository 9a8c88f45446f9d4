"""Where torch has no public way to see a container's tensors. Other calls go on unchanged."""


def install(kind: type) -> None:
    """Apply each patch for which this release of torch has the names."""
