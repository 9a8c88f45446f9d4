"""Optional dependencies."""

from importlib.util import find_spec


def require(*packages: str, extra: str, purpose: str) -> None:
    """Raise a one-line `ModuleNotFoundError` that says what to install. Nothing is imported."""
    for package in packages:
        if find_spec(package) is None:
            raise ModuleNotFoundError(
                f"{purpose} needs {package}: install nopad with its '{extra}' extra, "
                f'as in pip install ".[{extra}]"',
                name=package,
            )
