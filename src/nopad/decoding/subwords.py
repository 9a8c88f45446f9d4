"""What labels spell, by the marks of the tokenizer that made them.

In a *piece*, a space parts words, and a byte of an unfinished letter is a surrogate escape.
"""

import re
from collections.abc import Callable

from nopad.decoding.scripts import UNSPACED

BLANK = re.compile(r"[<\[](pad|blank|blk|eps|ctc)[>\]]", re.IGNORECASE)
SILENT = re.compile(rf"{BLANK.pattern}|[<\[](/?s|bos|eos|sos/eos|cls|sep|mask)[>\]]|", re.I)
TAG = re.compile(r"<.+>|\[.+\]")
_A_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE writes a printable byte as itself, and the others as the letters from U+0100 on.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + at): byte for at, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}


def to_bytes(piece: str) -> bytes:
    return piece.encode(errors="surrogateescape")


def readable(pieces: str) -> str:
    """Joined pieces as text, with U+FFFD for bytes that make no letter."""
    return pieces if pieces.isascii() else to_bytes(pieces).decode(errors="replace")


def pieces_of(labels: list[str]) -> list[str]:
    spell = _convention_of(labels)

    def piece_of(label: str) -> str:
        if byte := _A_BYTE.fullmatch(label):
            return bytes.fromhex(byte[1]).decode(errors="surrogateescape")
        return "" if SILENT.fullmatch(label) else spell(label)

    return [piece_of(label) for label in labels]


def _convention_of(labels: list[str]) -> Callable[[str], str]:
    if any("▁" in label for label in labels):
        return lambda label: label.replace("▁", " ")
    if _is_byte_level(labels):
        return _from_byte_level
    if any(re.match("##[^#]", label) for label in labels):
        return lambda label: label[2:] if re.match("##.", label) else f" {label}"
    if any(re.search(".</w>$", label) for label in labels):
        return lambda label: label.replace("</w>", " ")
    if joining := [label for label in labels if re.search("[^@]@@$", label)]:
        # Chinese beside English subwords often has no marks, and then no spaces either.
        is_segmented = any(map(UNSPACED.match, joining))

        def from_at_signs(label: str) -> str:
            if re.search(".@@$", label):
                return label[:-2]
            return label if UNSPACED.match(label) and not is_segmented else f"{label} "

        return from_at_signs
    separators = {"<space>"} if " " in labels else {"<space>", "|"}
    return lambda label: " " if label in separators else label


def _is_byte_level(labels: list[str]) -> bool:
    """Ġ is its space, but also a letter of Maltese, whose vocabularies have a separator."""
    if _BYTE_OF.keys() <= {*labels} or any(re.match("Ġ.", label) for label in labels):
        return True
    return "Ġ" in labels and {" ", "|", "<space>"}.isdisjoint(labels)


def _from_byte_level(label: str) -> str:
    if not _BYTE_OF.keys() >= {*label}:  # a token that was added later
        return label
    return bytes(map(_BYTE_OF.__getitem__, label)).decode(errors="surrogateescape")
