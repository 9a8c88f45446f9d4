"""Turn a program and its parameters into the steps that each call runs."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from nopad.compat.paddle.inference import products, recurrence, room
from nopad.compat.paddle.inference.rules import Value, bind, objections, plain
from nopad.compat.paddle.inference.table import ONLY_IN_PADDLE_1, RULES
from nopad.io.paddle.dataflow import single_assignment, values_in, variable_of
from nopad.io.paddle.program import Operation, Program
from nopad.io.recurrent.fluid_layers import MODES
from nopad.tensors.errors import FormatError

FAULTS = (ArithmeticError, IndexError, TypeError, ValueError)


class Step(NamedTuple):
    run: Callable[[dict[str, Any]], None]
    label: str
    made: list[str]
    spent: list[str]  # the values that no later step reads


class Plan(NamedTuple):
    constants: dict[str, Any]
    steps: list[Step]
    results: list[str]
    has_frozen: bool  # whether any step has a precision


def checked_operations(saved: Program) -> list[Operation]:
    """The operations but `feed`, in single assignment. Raise unless all of them can run."""
    if not saved.fetches:
        raise FormatError("it fetches nothing, so save_inference_model did not write it.")
    known = {*saved.feeds, *saved.parameters}
    operations = single_assignment([it for it in saved.operations if it.type != "feed"], known)
    read = {name for operation in operations for name in values_in(operation.inputs)}
    lacking = set()
    for operation in operations + saved.nested:
        if operation.type in ONLY_IN_PADDLE_1 and saved.release >= 2:
            lacking.add(f"{operation.type} of Paddle {saved.release}")
        elif operation.type in RULES:
            found = objections(RULES[operation.type], operation, read)
            lacking |= {f"{operation.type} {objection}" for objection in found}
        elif operation.type != "fetch":
            lacking.add(operation.type)
    if lacking:
        listed = (it if it.isprintable() else ascii(it) for it in sorted(lacking))
        raise FormatError(f"it needs operators that nopad lacks: {'; '.join(listed)}.")
    for operation in operations:
        if unknown := [name for name in values_in(operation.inputs) if name not in known]:
            raise FormatError(f"its {operation.type} reads {unknown[0]!r}, which nothing gives.")
        if operation.type != "fetch":
            known.update(values_in(operation.outputs))
    return operations


def parameters_read(saved: Program, operations: list[Operation]) -> list[str]:
    read = {name for operation in operations for name in values_in(operation.inputs)}
    return sorted(read.intersection(saved.parameters).difference(saved.feeds))


def make_plan(
    operations: list[Operation], parameters: Mapping[str, Value], precision: str, limit: int
) -> Plan:
    constants = dict(parameters)
    try:
        with np.errstate(all="ignore"), room.limited_to(limit):
            operations = [it for it in operations if not _run_now(it, constants)]
            operations = recurrence.fuse(operations, constants)
            operations = products.freeze(operations, constants, precision)
        fetches = [it for it in operations if it.type == "fetch"]
        results = [it.inputs["X"][0] for it in sorted(fetches, key=lambda it: it.attributes["col"])]
        steps, needed = [], {*results}
        for operation in reversed(operations):
            if operation.type != "fetch":
                spent = {*values_in(operation.inputs)} - needed
                run, made = _bind(operation, precision), values_in(operation.outputs)
                steps.append(Step(run, _label(operation), made, sorted(spent)))
                needed |= spent
    except FAULTS as error:
        raise FormatError(f"its parameters do not fit its operators: {error}") from None
    kept = {name: constants[name] for name in needed & {*constants}}
    has_frozen = any(
        it.type == recurrence.FUSED or it.attributes.get(products.RULE) for it in operations
    )
    return Plan(kept, steps[::-1], results, has_frozen)


def _run_now(operation: Operation, constants: dict[str, Any]) -> bool:
    """Run an operation that depends on no feed, and return whether it was one."""
    is_constant = all(name in constants for name in values_in(operation.inputs))
    if not is_constant or operation.type in ("fetch", *MODES):
        return False
    bind(RULES[operation.type], operation)(constants)
    made = [constants[name] for name in values_in(operation.outputs) if name in constants]
    room.current.get().take(sum(room.extent(plain(it).shape) for it in made))
    return True


def _bind(operation: Operation, precision: str) -> Callable[[dict[str, Any]], None]:
    if operation.type == recurrence.FUSED:
        return bind(recurrence.rule_for(operation, precision), operation)
    return bind(operation.attributes.get(products.RULE) or RULES[operation.type], operation)


def _label(operation: Operation) -> str:
    reads = [variable_of(name) for name in values_in(operation.inputs)]
    return f"{operation.type} of {reads}"
