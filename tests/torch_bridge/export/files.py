"""Exports a function of tensors, and runs the file in ONNX Runtime."""

import io

import onnx
import onnxruntime
import torch
from torch.testing import assert_close


class Model(torch.nn.Module):
    def __init__(self, function, layer):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, *inputs):
        return self.function(*inputs)


class Exported:
    """`axes` lists, for each of the example's tensors, those that may change size."""

    def __init__(self, dynamo, function, example, axes, layer=None, **options):
        self.model = Model(function, layer).eval()
        self.names = [f"x{at}" for at in range(len(example))]
        options |= {"input_names": self.names, "dynamo": dynamo, "verbose": False}
        if dynamo:
            shapes = tuple(dict.fromkeys(own, torch.export.Dim.DYNAMIC) for own in axes)
            program = torch.onnx.export(self.model, example, dynamic_shapes=(shapes,), **options)
            self.file = program.model_proto
        else:
            pairs = zip(self.names, axes, strict=True)
            named = {name: {axis: f"{name}_{axis}" for axis in own} for name, own in pairs}
            torch.onnx.export(
                self.model, example, saved := io.BytesIO(), dynamic_axes=named, **options
            )
            self.file = onnx.load_from_string(saved.getvalue())
        onnx.checker.check_model(self.file, full_check=True)
        assert {opset.domain for opset in self.file.opset_import} == {""}
        self.operators = {node.op_type for node in self.file.graph.node}
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(self.file.SerializeToString(), settings)

    def __call__(self, *inputs):
        feeds = {name: x.numpy() for name, x in zip(self.names, inputs, strict=True)}
        feeds = {used.name: feeds[used.name] for used in self.session.get_inputs()}
        return [torch.from_numpy(result) for result in self.session.run(None, feeds)]

    def assert_agrees(self, *inputs):
        with torch.no_grad():
            assert_close(self(*inputs), list(self.model(*inputs)), equal_nan=True)


def batch(lengths, *row, dtype=torch.float32):
    """Values and offsets."""
    return torch.randn(sum(lengths), *row, dtype=dtype), torch.tensor([0, *lengths]).cumsum(0)


OTHER_LENGTHS = [[4, 0, 7, 1, 0], [1], [0, 0], []]
