"""Paddle's programs: the protobuf message in `__model__` and `.pdmodel` files, as plain records."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

from nopad.extras import require
from nopad.io.paddle.fluid import DTYPES
from nopad.tensors.errors import FormatError, blaming

TENSOR = 7  # the kind of variable that is an array, with or without offsets

# The fields that we read, as "type name number". A star marks a repeated one.
_SCHEMA = {
    "Program": "Block* blocks 1, Version version 4",
    "Version": "int64 number 1",
    "Block": "Variable* variables 3, Operation* operations 4",
    "Variable": "bytes name 1, Type type 2, bool persistable 3, bool checks_feed 4",
    "Type": "int32 kind 1, Levelled array 3",
    "Levelled": "Tensor tensor 1, int32 levels 2",
    "Tensor": "int32 dtype 1, int64* shape 2",
    "Operation": "Slot* inputs 1, Slot* outputs 2, bytes type 3, Attribute* attributes 4",
    "Slot": "bytes name 1, bytes* variables 2",
    "Attribute": "bytes name 1, int32 int 3, float float 4, bytes text 5, int32* ints 6, "
    "float* floats 7, bytes* texts 8, bool bool 10, bool* bools 11, int32 block 12, int64 long 13, "
    "int64* longs 15, double* doubles 16, bytes variable 17, bytes* variables 18, "
    "double double 19, bytes scalar 20, bytes* scalars 21",
}


class Variable(NamedTuple):
    kind: int
    persistable: bool
    dtype: str | None
    shape: tuple[int, ...]  # -1 is any size, and () is unknown
    levels: int
    checks_feed: bool  # otherwise Paddle let a feed have any shape


class Operation(NamedTuple):
    """`inputs` and `outputs` map each slot that is in use to its variables."""

    type: str
    inputs: dict[str, list[str]]
    outputs: dict[str, list[str]]
    attributes: dict[str, Any]

    def input(self, slot: str) -> str | None:
        return self.inputs.get(slot, [None])[0]

    def output(self, slot: str) -> str | None:
        return self.outputs.get(slot, [None])[0]


class Program(NamedTuple):
    variables: dict[str, Variable]
    operations: list[Operation]
    nested: list[Operation]  # those in the bodies of loops and branches
    release: int  # Paddle's major version, or 0 if it is not recorded

    @property
    def parameters(self) -> list[str]:
        """The saved variables, in the order of a combined file."""
        saved = self.variables.items()
        return sorted(name for name, it in saved if it.persistable and it.kind == TENSOR)

    @property
    def feeds(self) -> list[str]:
        return self._ends("feed")

    @property
    def fetches(self) -> list[str]:
        return self._ends("fetch")

    def _ends(self, kind: str) -> list[str]:
        ends = [operation for operation in self.operations if operation.type == kind]
        columns = [end.attributes.get("col") for end in ends]
        names = [(end.output("Out") if kind == "feed" else end.input("X")) or "" for end in ends]
        by_column = {it: name for it, name in zip(columns, names, strict=True) if type(it) is int}
        if "" in names or by_column.keys() != {*range(len(ends))}:
            raise FormatError(f"its {kind} operators lack a variable, or are not numbered from 0.")
        return [by_column[column] for column in range(len(ends))]


def read(path: Path) -> Program:
    with blaming(path):
        return parse(read_bytes(path))


def read_bytes(path: Path) -> bytes:
    if path.exists() and not (path.is_file() or path.is_fifo()):
        raise FormatError("it is not a regular file.")
    return path.read_bytes()


def parse(data: bytes) -> Program:
    require("google.protobuf", extra="paddle", purpose="Reading a Paddle program")
    from google.protobuf.message import DecodeError

    try:
        message = _message_class().FromString(data)
    except DecodeError:
        raise FormatError("it is truncated or damaged, or is no Paddle program.") from None
    if not (blocks := message.blocks):
        raise FormatError("it holds no operators, so it is truncated, or is no Paddle program.")
    return Program(
        {_text(it.name): _variable(it) for block in reversed(blocks) for it in block.variables},
        [_operation(it) for it in blocks[0].operations],
        [_operation(it) for block in blocks[1:] for it in block.operations],
        message.version.number // 1_000_000,
    )


def _variable(message: Any) -> Variable:
    array = message.type.array
    dtype = DTYPES.get(array.tensor.dtype) if array.tensor.HasField("dtype") else None
    shape = tuple(array.tensor.shape)
    return Variable(
        message.type.kind, message.persistable, dtype, shape, array.levels, message.checks_feed
    )


def _operation(message: Any) -> Operation:
    inputs, outputs = (
        {_text(slot.name): [*map(_text, slot.variables)] for slot in slots if slot.variables}
        for slots in (message.inputs, message.outputs)
    )
    attributes = {_text(it.name): _value(it) for it in message.attributes}
    return Operation(_text(message.type), inputs, outputs, attributes)


def _value(attribute: Any) -> Any:
    """Only the field of an attribute's own type is present, and none is for an empty list."""
    for field, value in attribute.ListFields():
        if field.name in ("variable", "variables", "scalar", "scalars"):
            return f"<{field.name}>"  # Paddle 2's indirect values, which then fit no operator
        if field.name in ("text", "texts"):
            return _text(value) if field.name == "text" else [*map(_text, value)]
        if field.name != "name":
            return value if isinstance(value, int | float) else list(value)
    return []


def _text(data: bytes) -> str:
    return data.decode(errors="replace")


@functools.cache
def _message_class() -> Any:
    """Built at run time, as generated code works with only some versions of protobuf."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    codes = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="program.proto", syntax="proto2")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for kind, name, number in map(str.split, fields.split(",")):
            label = codes.LABEL_REPEATED if kind.endswith("*") else codes.LABEL_OPTIONAL
            field = message.field.add(name=name, number=int(number), label=label)
            if (kind := kind.rstrip("*")) in _SCHEMA:
                field.type, field.type_name = codes.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(codes, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Program"))
