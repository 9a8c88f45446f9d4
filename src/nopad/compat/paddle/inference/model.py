"""`load_inference_model`, and the callable that it returns."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nopad.compat.paddle.inference import plan, room
from nopad.compat.paddle.inference.rules import Value, plain, under
from nopad.cpu.formats import FORMATS
from nopad.io.paddle import model as paddle_model, program
from nopad.io.paddle.program import Variable
from nopad.tensors.arrays import astype, dtype_name, to_host
from nopad.tensors.checks import (
    WORKING_DTYPES,
    as_array,
    as_int,
    as_integers,
    check_choice,
    check_pickle_version,
    check_shape,
)
from nopad.tensors.errors import FormatError, blaming
from nopad.tensors.ragged import Ragged
from nopad.torch_bridge.forms import uncompiled

_PICKLE_VERSION = 1
_OP = "InferenceModel"


def load_inference_model(
    path: str | os.PathLike[str],
    model_filename: str | None = None,
    params_filename: str | None = None,
    *,
    precision: str = "full",
    max_values: int | None = None,
) -> "InferenceModel":
    """Load what fluid's `save_inference_model` wrote, to run it on NumPy arrays and `Ragged`.

    Args:
        path: The model's folder, or its program file.
        model_filename: The program, if it is neither `__model__` nor the only one in the folder.
        params_filename: The file of all parameters, if the folder has several such files.
        precision: Of the recurrent layers and the products with saved weights: "full",
            "bfloat16" or "int8".
        max_values: How many values the program may hold at once, so that a damaged one cannot
            take all memory. The default grows with the parameters and the feeds.

    Raises:
        FormatError: If a file is damaged, or if the program needs operators or attribute values
            that nopad lacks, all of which it names. This is a `ValueError`.
    """
    path = Path(path)
    program_path = path / model_filename if model_filename else _program_at(path)
    folder = path if model_filename else program_path.parent
    with blaming(program_path):
        data = program.read_bytes(program_path)
        saved = program.parse(data)
        names = plan.parameters_read(saved, plan.checked_operations(saved))
    combined = folder / params_filename if params_filename else None
    if combined is None and paddle_model.lacking_files(folder, names):
        combined = paddle_model.find_combined(program_path)
    parameters = paddle_model.read_parameters(saved, folder, combined, names)
    with blaming(program_path):
        model = InferenceModel(data, parameters, precision=precision, max_values=max_values)
    if precision != "full" and not model._plan.has_frozen:
        raise ValueError(
            f"load_inference_model: precision={precision!r} would have no effect, as the program "
            "has no recurrent layer and no product with saved weights. Leave it out."
        )
    return model


class InferenceModel:
    """A Paddle program with its parameters. It may be called from several threads, and pickled.

    `load_inference_model` builds one.

    Args:
        program_bytes: The contents of a `__model__` file.
        parameters: The saved arrays by name, which must not change afterwards.

    Attributes:
        feed_names: The inputs, in the order in which a call takes them.
        fetch_names: The outputs, in the order in which it returns them.
    """

    __module__ = "nopad.compat.paddle"  # pickles name the public path, which never moves

    @uncompiled
    def __init__(
        self,
        program_bytes: bytes,
        parameters: Mapping[str, Any],
        *,
        precision: str = "full",
        max_values: int | None = None,
    ) -> None:
        check_choice(_OP, "precision", precision, FORMATS)
        saved = program.parse(program_bytes)
        operations = plan.checked_operations(saved)
        names = plan.parameters_read(saved, operations)
        if missing := [name for name in names if name not in parameters]:
            raise ValueError(f"{_OP}: parameters lacks {missing}, which the program reads.")
        parameters = {name: parameters[name] for name in names}
        self.feed_names, self.fetch_names = tuple(saved.feeds), tuple(saved.fetches)
        self._declared = [saved.variables.get(name) for name in self.feed_names]
        self._limit, self._per_feed = room.allowance(map(plain, parameters.values()))
        if max_values is not None:
            self._limit, self._per_feed = as_int(_OP, "max_values", max_values, least=1), 0
        self._plan = plan.make_plan(operations, parameters, precision, self._limit)
        self._stored = {
            "program": program_bytes,
            "parameters": parameters,
            "precision": precision,
            "max_values": max_values,
        }

    @uncompiled
    def __call__(self, /, *feeds: Any, **named_feeds: Any) -> list[Value]:
        """Run the program. A LoD tensor is a `Ragged`, among the feeds and the results."""
        if named_feeds or len(feeds) != len(self.feed_names):
            feeds = self._in_order(feeds, named_feeds)
        values = self._plan.constants.copy()
        for name, declared, feed in zip(self.feed_names, self._declared, feeds, strict=True):
            values[name] = _as_feed(name, feed, declared)
        limit = self._limit + self._per_feed * sum(plain(values[it]).size for it in self.feed_names)
        held: dict[str, int] = {}
        # As in Paddle, NaN and infinity are results.
        with np.errstate(all="ignore"), room.limited_to(limit) as free:
            for run, label, made, spent in self._plan.steps:
                try:
                    run(values)
                    for name in made:
                        held[name] = room.extent(plain(values[name]).shape)
                        free.take(held[name])
                except plan.FAULTS as error:
                    kinds = (kind for kind in (IndexError, TypeError) if isinstance(error, kind))
                    kind = next(kinds, ValueError)
                    raise kind(f"{_OP}: in the {label}: {error}") from error
                for name in spent:
                    del values[name]
                    free.used -= held.pop(name, 0)
            results = [values[name] for name in self._plan.results]
            free.used = 0
            free.check(sum(plain(result).size for result in results))
        # Copies, as a result may be a view of a feed, a parameter or another result.
        return [under(result, np.array(plain(result))) for result in results]

    def _in_order(self, feeds: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        rest = self.feed_names[len(feeds) :]
        if len(feeds) > len(self.feed_names) or {*named} != {*rest}:
            raise TypeError(
                f"{_OP}: the feeds are {[*self.feed_names]}, but {len(feeds)} came by position "
                f"and {[*named]} by name. Pass each once."
            )
        return (*feeds, *[named[name] for name in rest])

    def __getstate__(self) -> dict[str, Any]:
        return {"version": _PICKLE_VERSION, **self._stored}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        check_pickle_version(_OP, stored["version"], _PICKLE_VERSION)
        arguments = stored["program"], stored["parameters"]
        options = {"precision": stored["precision"], "max_values": stored.get("max_values")}
        InferenceModel.__init__(self, *arguments, **options)

    def __repr__(self) -> str:
        return f"{_OP}(feeds={[*self.feed_names]}, fetches={[*self.fetch_names]})"


def _program_at(path: Path) -> Path:
    if (found := paddle_model.find_program(path)) is not None:
        return found
    if path.is_dir() or not path.exists():
        raise FileNotFoundError(
            f"load_inference_model: there is no __model__, nor one other program, at {path}. "
            "Pass the folder that save_inference_model wrote, and any model_filename."
        )
    with blaming(path):
        raise FormatError("it is no Paddle program, and there is none beside it.")


def _as_feed(name: str, feed: Any, declared: Variable | None) -> Value:
    """Bring a feed to the dtype and the shape that the program declares."""
    what = f"the feed {name!r}"
    values = as_array(_OP, what, plain(feed))
    if declared is not None and declared.dtype is not None:
        dtype, shape = np.dtype(declared.dtype), declared.shape
        if dtype.kind in "iu":
            exact = to_host(as_integers(_OP, what, values))
            values = exact.astype(dtype, copy=False)
            if values is not exact and (values != exact).any():
                raise ValueError(f"{_OP}: {what} holds a number that does not fit {dtype}.")
        elif dtype_name(values).startswith("complex"):
            raise TypeError(f"{_OP}: {what} must be {dtype}, but is {dtype_name(values)}.")
        else:
            working = astype(values, WORKING_DTYPES.get(dtype_name(values), "float64"))
            values = to_host(working).astype(dtype, copy=False)
        if shape[-1:] == (1,) and values.ndim == len(shape) - 1:
            values = values[..., None]
        if declared.checks_feed and shape:
            check_shape(_OP, what, values, *["any" if size < 0 else size for size in shape])
    values = to_host(values)
    return feed.with_values(values) if isinstance(feed, Ragged) else values
