"""How a `state_dict` that was read from another framework's file tells of its equations.

Each option that torch lacks is a key, such as "needs reset_after=False", with an empty tensor.
Torch's own layers refuse that key, and ours take it if they have the option. A graph also tells
which options are off. That goes into the dict's metadata, which torch's layers pass over.
"""

from nopad.ops.rnn.options import Options

MARK = "needs "
METADATA_KEY = "nopad_equations"


def keys(options: Options) -> list[str]:
    """Peepholes need none, since they have weights."""
    return [MARK + it for it in equations(options)[1:] if not it.startswith("peepholes")]


def equations(options: Options) -> list[str]:
    changed = {"mode": options.mode} | options.changed()
    return [f"{name}={_rounded(value)!r}" for name, value in changed.items()]


def _rounded(value: object) -> object:
    """A file holds the bounds of a clip as float32."""
    return tuple(float(f"{it:.6g}") for it in value) if isinstance(value, tuple) else value
