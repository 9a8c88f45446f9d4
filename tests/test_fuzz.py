"""Valid and invalid arguments for every operator, with the bounds of every kernel access checked.

That switch is read at import, so one test runs the `fuzz_*` functions in a new process.
"""

import contextlib
import inspect
import re
import traceback
from collections import deque
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import nopad
from nopad.cpu.compiler import target
from nopad.cpu.runtime import call
from tests.fuzz.damage import COMPARABLE, DAMAGES, JUNK, other_offsets, replace_one
from tests.fuzz.rows import ROWS
from tests.table import arrays_of, as_torch, assert_close, gradients

TOLERANCE = 1e-10
LENGTHS = st.lists(st.integers(0, 4) | st.sampled_from([7, 8, 9, 17, 31]), max_size=5)
SEEDS = st.integers(0, 2**32)
every_row = pytest.mark.parametrize("name", ROWS)


def test_fuzz_with_bounds_checks(run_python):
    options = "-q", "-p", "no:cacheprovider", "-o", "python_functions=fuzz_"
    assert " passed" in run_python("-m", "pytest", __file__, *options, NOPAD_CHECK_BOUNDS=1)


@pytest.fixture(autouse=True, scope="module")
def _cut_every_job_into_tasks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(call, "_NANOSECONDS_PER_THREAD", 0)
        patch.setattr(call, "_idle", deque())
        yield
    nopad.set_num_threads(None)


def _draw(data, name):
    """An operator, valid arguments for it, and a random generator."""
    op, rng = data.draw(ROWS[name]), np.random.default_rng(data.draw(SEEDS))
    args = op.sample(rng, data.draw(LENGTHS))
    nopad.set_num_threads(data.draw(st.sampled_from([1, 3])))
    return op, args if data.draw(st.booleans()) else as_torch(args, "float64"), rng


def _has_gradients(op, args):
    floats = [array for array in arrays_of(args) if "float" in str(array.dtype)]
    return op.differentiable and floats and all(getattr(a, "requires_grad", 0) for a in floats)


@contextlib.contextmanager
def _allowing_clear_errors():
    """Ours start with the operator's name. Those of NumPy, torch and the bounds checks do not."""
    try:
        yield
    except (ValueError, TypeError, IndexError, MemoryError, AttributeError, RuntimeError) as error:
        files = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
        if not any(file.is_relative_to(Path(nopad.__file__).parent / "ops") for file in files):
            return  # the row's own code tripped, before it reached the operator
        is_clear = isinstance(error, ValueError | TypeError | IndexError) and re.match(
            r"[\w.]+: .*[.)]$", str(error)
        )
        if not is_clear and not isinstance(error, MemoryError):
            raise


def fuzz_the_checks_are_on():
    assert target.CHECK_BOUNDS


@every_row
@settings(max_examples=5)
@given(data=st.data())
def fuzz_valid_arguments_give_the_reference(name, data):
    op, args, _ = _draw(data, name)
    exact_args = as_torch(args, "float64")
    result, expected = op.call(*args), op.reference(*exact_args)
    assert_close(result, expected, TOLERANCE)
    if _has_gradients(op, args):
        assert_close(gradients(result, args), gradients(expected, exact_args), TOLERANCE)


@every_row
@settings(max_examples=12)
@given(data=st.data(), damage=st.sampled_from(DAMAGES))
def fuzz_a_damaged_argument_gives_the_reference_or_a_clear_error(name, data, damage):
    op, args, rng = _draw(data, name)
    args = replace_one(args, damage, rng)
    result = None
    with _allowing_clear_errors():
        result = op.call(*args)
    if result is None:
        return
    if _has_gradients(op, args):
        gradients(result, args)
    # Other offsets can repeat a column within a row, which the reference of dot does not sum.
    if damage in COMPARABLE and not (damage is other_offsets and name.startswith("dot")):
        assert_close(result, op.reference(*as_torch(args, "float64")), TOLERANCE)


@every_row
@settings(max_examples=5)
@given(data=st.data(), value=st.sampled_from(JUNK))
def fuzz_a_junk_option_gives_a_result_or_a_clear_error(name, data, value):
    op, args, _ = _draw(data, name)
    options = list(inspect.signature(op.call).parameters)[len(args) :]
    if options:
        with _allowing_clear_errors():
            op.call(*args, **{data.draw(st.sampled_from(options)): value})
