"""A one-layer torch LSTM or GRU, run by ONNX Runtime and by OpenVINO.

A runtime takes padded batches, each with its lengths. It returns a function that runs them all, and
gives their `(steps, sequences, units)` outputs.
"""

from functools import partial
from importlib.util import find_spec

import numpy as np
import torch


def _as_onnx(module, shape=("steps", "sequences"), *, reads_lengths):
    from onnx import TensorProto, helper, numpy_helper

    is_lstm = module.mode == "LSTM"
    order = [0, 3, 1, 2] if is_lstm else [1, 0, 2]
    w, r, *biases = (
        np.concatenate([np.split(p.detach().numpy(), len(order))[gate] for gate in order])
        for p in module.parameters()
    )
    constants = {"W": w, "R": r, "B": np.concatenate(biases)}
    declare = partial(helper.make_tensor_value_info, elem_type=TensorProto.FLOAT, shape=None)
    inputs = [declare("X", shape=[*shape, module.input_size])]
    if reads_lengths:
        inputs.append(declare("L", elem_type=TensorProto.INT32))
    operands = ["X", *constants, *(it.name for it in inputs[1:])]
    options = {"hidden_size": module.hidden_size} | ({} if is_lstm else {"linear_before_reset": 1})
    graph = helper.make_graph(
        [helper.make_node(module.mode, operands, ["Y"], **options)],
        module.mode,
        inputs,
        [declare("Y")],
        [numpy_helper.from_array(value[None], name) for name, value in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=9)


def onnxruntime(module, batches, rewrite=lambda model: model):
    from onnxruntime import InferenceSession, SessionOptions

    settings = SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = torch.get_num_threads(), 3
    model = rewrite(_as_onnx(module, reads_lengths=True))
    session = InferenceSession(model.SerializeToString(), settings)
    feeds = [{"X": x.numpy(), "L": lengths.astype(np.int32)} for x, lengths in batches]
    return lambda: [session.run(None, feed)[0][:, 0] for feed in feeds]


def openvino(module, batches, precision="f32"):
    """It gets no lengths, which would put a slow loop in the place of its fused kernel."""
    from openvino import Core

    feeds, core = [x.numpy() for x, _ in batches], Core()
    is_fixed = len(feeds) == 1
    shape = feeds[0].shape[:2] if is_fixed else ("steps", "sequences")
    model = core.read_model(_as_onnx(module, shape, reads_lengths=False).SerializeToString())
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": precision,
        "ENABLE_CPU_PINNING": False,
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    infer = partial(request.infer, share_inputs=True, share_outputs=is_fixed)
    return lambda: [infer(x)[0][:, 0] for x in feeds]


RUNTIMES = {run.__name__: run for run in (onnxruntime, openvino) if find_spec(run.__name__)}
