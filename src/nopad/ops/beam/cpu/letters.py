"""The kinds of letters. A *script* is a table by code point, in which 0 is a plain letter.

An entry has the kind in its low bits. Above them may be the letter in the language model's case.
"""

from nopad.cpu.jit import inline
from nopad.tensors.arrays import HostArray

# A MARK is punctuation or a space. A letter that is ALONE needs no space to begin or end a word.
PLAIN, APOSTROPHE, MARK, ALONE, BYTE = range(5)
KIND_BITS = 3
SPACE, REPLACEMENT = ord(" "), 0xFFFD


@inline
def kind_of(script: HostArray, letter: int) -> int:
    return script[letter] & (1 << KIND_BITS) - 1


@inline
def joins(script: HostArray, symbol: int) -> bool:
    """No word ends between two such symbols."""
    return kind_of(script, symbol) <= APOSTROPHE


@inline
def in_models_case(script: HostArray, letter: int) -> int:
    other = int(script[letter] >> KIND_BITS)
    return other if other else letter


@inline
def at_an_edge(apostrophe: int) -> int:
    """The symbol of an apostrophe that is not inside a word. It is a MARK, and no real letter."""
    return 0xD800 + (apostrophe & 0xFF)
