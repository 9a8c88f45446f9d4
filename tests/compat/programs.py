"""Write small Paddle programs, which is how a test gets one that Paddle would not have saved."""

from nopad.io.paddle import program

_FIELDS = {bool: "bool", int: "int", float: "float", str: "text", list: "ints"}


def program_bytes(*operations, feeds=("x",), fetch="y", parameters=(), version=0):
    """Each operation is `(type, inputs, outputs, attributes)`, with one variable in a slot."""
    message = program._message_class()()
    message.version.number, block = version, message.blocks.add()
    for name in parameters:
        block.variables.add(name=name.encode(), persistable=True).type.kind = program.TENSOR
    starts = [("feed", {}, {"Out": name}, {"col": k}) for k, name in enumerate(feeds)]
    ends = [("fetch", {"X": fetch}, {}, {"col": 0})] if fetch else []
    for kind, inputs, outputs, attributes in [*starts, *operations, *ends]:
        operation = block.operations.add(type=kind.encode())
        for slots, given in (operation.inputs, inputs), (operation.outputs, outputs):
            for slot, name in given.items():
                slots.add(name=slot.encode(), variables=[name.encode()])
        for name, value in attributes.items():
            field = {_FIELDS[type(value)]: value.encode() if isinstance(value, str) else value}
            operation.attributes.add(name=name.encode(), **field)
    return message.SerializeToString()
