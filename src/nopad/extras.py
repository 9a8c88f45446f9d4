"""Optional dependencies."""

from importlib.util import find_spec


def is_installed(package: str) -> bool:
    try:
        return find_spec(package) is not None
    except ModuleNotFoundError:  # the "google" of "google.protobuf"
        return False


def require(*packages: str, extra: str, purpose: str) -> None:
    """Raise a one-line `ModuleNotFoundError` that says what to install. Nothing is imported."""
    for package in packages:
        if not is_installed(package):
            raise ModuleNotFoundError(
                f"{purpose} needs {package.rpartition('.')[2]}: install nopad with its '{extra}' "
                f'extra, as in pip install ".[{extra}]"',
                name=package,
            )
