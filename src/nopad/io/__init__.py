"""Read the weight files of MXNet and PaddlePaddle, with neither installed, and those of ONNX."""

from nopad.io.formats import load
from nopad.io.loaded import BesideGraph
from nopad.io.onnx.arrays import OnnxArrays
from nopad.io.recurrent.api import frozen_rnn, rnn_state_dict
from nopad.tensors.errors import FormatError

__all__ = ["BesideGraph", "FormatError", "OnnxArrays", "frozen_rnn", "load", "rnn_state_dict"]
