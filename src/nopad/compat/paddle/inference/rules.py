"""How an entry of the table reads an operator's slots and attributes, and what it must refuse."""

import functools
import inspect
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, Literal, NamedTuple, get_args, get_origin

from nopad.io.paddle.dataflow import values_in
from nopad.io.paddle.program import Operation
from nopad.tensors.arrays import Array
from nopad.tensors.ragged import Ragged

Value = Array | Ragged

# Attributes that change no result at inference: bookkeeping, devices, training, and the scales of
# a quantisation that `use_quantizer` or the weights' dtype would have to switch on.
_INERT = re.compile(
    r"op_\w+|@\w+@|use_(cudnn|mkldnn|onednn|global_stats)|mkldnn_data_type|force_cpu|place_type|"
    r"workspace_size_MB|(x_|y_)?data_format|is_test|(fix_)?seed|momentum|trainable_statistics|"
    r"is_sparse|is_distributed|grad_inplace|remote_prefetch|trainer_id|height_sections|epmap|"
    r"table_(names|class)|entry(_config)?|slot|overwrite|infer_flags|in_dtype|inplace|"
    r"[Ss]cale_(x|y|in|out|weights)|force_fp32_output|with_quant_attr|out_threshold|struct_name"
)


class Rule(NamedTuple):
    """One operator type.

    Attributes:
        call: It takes the inputs by position. Its keyword-only parameters are the attributes,
            and their annotations the values that it can take.
        inputs: Slots. "?" marks one that may be absent, and "*" one that holds a list.
        outputs: Slots. With several, or with "*", `call` returns a sequence.
        levels: With "first" or "none", `call` sees plain arrays. "first" then puts the offsets of
            the first input on each result that has as many rows. With "own" it sees `Ragged`.
    """

    call: Callable[..., Any]
    inputs: str = "X"
    outputs: str = "Out"
    levels: Literal["first", "none", "own"] = "first"


def plain(value: Any) -> Any:
    return value.values if isinstance(value, Ragged) else value


def under(model: Value, values: Array) -> Value:
    """Give `values` the offsets of `model`, if that has any and they fit."""
    if isinstance(model, Ragged) and values.shape[:1] == model.values.shape[:1]:
        return model.with_values(values)
    return values


def objections(rule: Rule, operation: Operation, read: Collection[str]) -> Iterator[str]:
    """What the rule cannot do as `operation` asks. `read` has the values that anything reads."""
    slots = {slot.rstrip("?*"): slot for slot in rule.inputs.split()}
    for slot, names in operation.inputs.items():
        if slot not in slots:
            yield f"with the input {slot}"
        elif len(names) > 1 and "*" not in slots[slot]:
            yield f"with several inputs {slot}"
    for slot, marked in slots.items():
        if slot not in operation.inputs and "?" not in marked:
            yield f"without the input {slot}"
    made = values_in(_outputs(rule, operation))
    for slot, names in operation.outputs.items():
        if any(name in read and name not in made for name in names):
            yield f"with the output {slot}"
    wanted = _attributes(rule.call)
    for name, value in operation.attributes.items():
        if name in wanted:
            if not _fits(value, wanted[name].annotation):
                yield f"with {name}={value!r}"
        elif value and not _INERT.fullmatch(name):  # Paddle's additions are off when they are 0
            yield f"with {name}={value!r}"
    for name, parameter in wanted.items():
        if parameter.default is parameter.empty and name not in operation.attributes:
            yield f"without {name}"


def bind(rule: Rule, operation: Operation) -> Callable[[dict[str, Any]], None]:
    """Return a function that runs the operation on a dict of values, and adds its results."""
    given, levels = operation.attributes, rule.levels
    options = {it.name: given[name] for name, it in _attributes(rule.call).items() if name in given}
    call = functools.partial(rule.call, **options)
    sources: list[Any] = [
        operation.inputs.get(slot.rstrip("?*"), [])
        if "*" in slot
        else operation.input(slot.rstrip("?"))
        for slot in rule.inputs.split()
    ]
    first = None
    if levels == "first" and sources:
        first = sources[0][0] if isinstance(sources[0], list) else sources[0]
    targets = [name for names in _outputs(rule, operation).values() for name in names or [""]]
    is_single = " " not in rule.outputs and "*" not in rule.outputs
    see = (lambda value: value) if levels == "own" else plain

    def run(values: dict[str, Any]) -> None:
        results = call(
            *[
                [see(values[it]) for it in name] if type(name) is list else see(values.get(name))
                for name in sources
            ]
        )
        for name, result in zip(targets, [results] if is_single else results, strict=True):
            values[name] = under(values[first], result) if first else result

    return run


def _outputs(rule: Rule, operation: Operation) -> dict[str, list[str]]:
    return {
        slot: operation.outputs.get(slot.rstrip("*"), [])[: None if slot.endswith("*") else 1]
        for slot in rule.outputs.split()
    }


def _attributes(call: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(call).parameters.values()
    return {it.name.rstrip("_"): it for it in parameters if it.kind is it.KEYWORD_ONLY}


def _fits(value: Any, annotation: Any) -> bool:
    if get_origin(annotation) is Literal:
        return value in get_args(annotation)
    if get_origin(annotation) is not None:  # a sequence
        return isinstance(value, list) and all(_fits(it, *get_args(annotation)) for it in value)
    return isinstance(value, {float: int | float, bool: int}.get(annotation, annotation))
