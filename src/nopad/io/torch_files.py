"""Torch's checkpoints are not read, but they are named as what they are."""

from collections.abc import Iterable

from nopad.tensors.errors import FormatError

# The number that the format of before torch 1.6 pickles first.
_OLD_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_REFUSAL = (
    "it is a torch checkpoint, which only torch reads. Open it with torch.load(path, "
    "weights_only=True), or torch.jit.load if it is TorchScript. io.frozen_rnn takes the "
    "state_dict in it, and io.load what safetensors.torch.save_file writes of that."
)


def refuse_pickle(head: bytes) -> None:
    if head.startswith(b"\x80") and _OLD_MAGIC in head:
        raise FormatError(_REFUSAL)


def refuse_zip(members: Iterable[str]) -> None:
    if any(name.endswith("/data.pkl") for name in members):
        raise FormatError(_REFUSAL)
