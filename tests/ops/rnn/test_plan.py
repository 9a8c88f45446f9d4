"""How a batch is shared among threads, on machines of any size."""

from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

from nopad.cpu.formats import FLOAT
from nopad.cpu.runtime import pool
from nopad.cpu.runtime.call import entry
from nopad.ops.rnn.cpu import layer, plan
from nopad.ops.rnn.cpu.layout import layout_of
from nopad.ops.rnn.options import parse_options
from nopad.ops.rnn.shapes import Network
from tests.ops.rnn.cases import SINGLE_OPTIONS, random_case
from tests.table import as_torch, assert_same_bits, gradients


@entry
def _make(call, costs, offsets, order, bounds):
    made = plan.make_plan(call, costs, offsets)[1]
    for place in range(len(order)):
        order[place] = made.order[place]
    for group in range(1 + len(made.boards) // costs.directions):
        bounds[group] = made.bounds[group]
    return len(made.boards), made.crew, made.slices


def _plan_for(costs, lengths):
    order, bounds = np.zeros(len(lengths), np.int64), np.zeros(len(lengths) + 1, np.int64)
    runs, crew, slices = _make(costs, np.cumsum([0, *lengths]), order, bounds)
    bounds = bounds[: 1 + runs // costs.directions]
    return SimpleNamespace(order=order, bounds=bounds, runs=runs, crew=crew, slices=slices)


def _plan(lengths, hidden, inputs=256, directions=1, backward=False):
    network = Network(parse_options("rnn", "lstm", {}), 1, directions, inputs, hidden, 0, False)
    layout = layout_of(network, "float32")
    costs = plan.costs_of(layout, "float32", FLOAT, backward)
    return _plan_for(costs._replace(panels=-(-hidden // 16)), lengths)


@pytest.mark.parametrize("threads", [1, 2, 3, 16, 64])
@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize("count", [64, 256, 5000])
@pytest.mark.parametrize("backward", [False, True])
def test_plans_cover_the_batch_and_keep_the_threads_busy(
    threads, directions, count, backward, rng, use_threads
):
    use_threads(threads)
    lengths = rng.integers(20, 60, count)
    groups = _plan(lengths, 512, directions=directions, backward=backward)
    assert sorted(groups.order) == list(range(count))
    members = [lengths[groups.order[a:b]] for a, b in pairwise(groups.bounds)]
    assert sum(map(len, members)) == count
    loads = np.zeros(threads // groups.crew)
    for group in members:
        for _ in range(directions):
            loads[loads.argmin()] += (group.sum() + 2 * group.max()) / groups.slices
    ideal = directions * (lengths.sum() + 2 * sum(group.max() for group in members)) / threads
    assert loads.max() <= 1.25 * ideal


def test_one_long_sequence_uses_the_cores(use_threads):
    use_threads(2)
    by_units = _plan([1, 100_000, 3], hidden=256)
    assert (by_units.crew, by_units.slices) == (2, 2)
    by_input_rows = _plan([1, 100_000, 3], hidden=16)
    assert (by_input_rows.crew, by_input_rows.slices) == (2, 1)
    both_ways = _plan([100_000], hidden=256, directions=2)
    assert (both_ways.runs, both_ways.crew) == (2, 1)


@pytest.mark.parametrize("threads", [16, 64])
def test_a_few_sequences_use_many_cores(threads, use_threads):
    use_threads(threads)
    made = _plan([300] * 4, hidden=1024)
    assert made.runs * made.slices == threads


@pytest.mark.parametrize(("lengths", "groups"), [([50] * 8, 8), ([500] + [0] * 100, 2)])
def test_the_search_ends_soon_with_more_crews_than_sequences(lengths, groups, monkeypatch):
    tries, fill = [], plan._fill
    monkeypatch.setattr(plan, "_fill", lambda *args: tries.append(args) or fill(*args))
    costs, bounds = (
        plan.Costs(100.0, 100.0, 1.0, 200.0, 350.0, 1, 1),
        np.empty(len(lengths) + 1, np.int64),
    )
    assert plan._cut(np.array(lengths), costs, 64, bounds) == groups
    assert len(tries) < 20


@pytest.mark.parametrize("case", SINGLE_OPTIONS + [random_case(seed) for seed in range(8)], ids=str)
@pytest.mark.parametrize(("is_alone", "slices"), [(False, 3), (False, 1), (True, 3)])
def test_a_crew_gives_the_same_bits(case, is_alone, slices, rng, use_threads, monkeypatch):
    def outcome():
        args = as_torch(sample, "float32")
        result = case.call(*args)
        return result, gradients(result, args)

    def with_crew(*args, backward=False):
        engine, splits_units = engine_of(*args, backward=backward), backward or slices == 3
        costs = plan.Costs(1e3 * (not splits_units), 1.0, 0.0, 1.0, 1e3 * (not splits_units), 1, 3)
        # With two directions, each gets a crew.
        use_threads(3 * engine.layout.directions)
        costs = costs._replace(directions=engine.layout.directions)
        made = _plan_for(costs, lengths)
        assert (made.crew, made.slices) == (3, 3 if splits_units else 1)
        return engine._replace(costs=costs)

    case, lengths = replace(case, hidden=70, projection=case.projection and 20), [2, 100, 0, 5]
    sample, engine_of = case.sample(rng, lengths), layer.engine_of
    use_threads(1)
    alone = outcome()
    monkeypatch.setattr(layer, "engine_of", with_crew)
    if is_alone:  # the first member finds nobody else there
        monkeypatch.setattr("nopad.cpu.runtime.threads.openmp", tuple)
        pool.the_pool().mailbox[pool._IS_TAKEN] = 1
    try:
        assert_same_bits(outcome(), alone)
    finally:
        pool.the_pool().mailbox[pool._IS_TAKEN] = 0
