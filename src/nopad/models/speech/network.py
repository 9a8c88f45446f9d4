"""The acoustic model: from waveforms to scores."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nopad.models.speech.convolutions import activate_rows
from nopad.models.speech.extractor import Extractor
from nopad.models.stack import Stack
from nopad.ops.conv.api import sequence_conv
from nopad.ops.linear.cpu.rows import ACTIVATIONS
from nopad.ops.linear.frozen import FrozenLinear
from nopad.tensors.arrays import HostArray
from nopad.tensors.ragged import Ragged, shape_of


class Positions(NamedTuple):
    """A wide convolution over the frames, whose result is added to them to tell their order."""

    weight: HostArray
    bias: HostArray
    activation: str

    def __call__(self, x: Ragged[HostArray]) -> HostArray:
        channels, per_group, taps = self.weight.shape
        padding, groups = (taps // 2, (taps - 1) // 2), channels // per_group
        rows = sequence_conv(x, self.weight, self.bias, padding=padding, groups=groups).values
        activate_rows(ACTIVATIONS.index(self.activation), rows)
        return rows


class Network(NamedTuple):
    extractor: Extractor
    projection: FrozenLinear
    positions: Positions
    stack: Stack
    head: FrozenLinear

    def __call__(self, waveforms: Sequence[HostArray]) -> HostArray:
        """`(frames, classes)`, of waveforms that each make a frame or more."""
        lengths = self.extractor.count_frames(np.array([*map(len, waveforms)]))
        x = Ragged.from_lengths(self.projection(self.extractor(waveforms)), lengths)
        rows = self.positions(x)
        rows += x.values
        return self.head(self.stack(rows, shape_of("Recognizer", "frames", x)))

    def stored(self) -> dict[str, Any]:
        return self._asdict() | {
            "extractor": self.extractor.stored(),
            "positions": self.positions._asdict(),
            "stack": self.stack.stored(),
        }

    @classmethod
    def of_stored(cls, stored: dict[str, Any]) -> "Network":
        return cls(
            Extractor.of_stored(stored["extractor"]),
            stored["projection"],
            Positions(**stored["positions"]),
            Stack.of_stored(stored["stack"]),
            stored["head"],
        )
