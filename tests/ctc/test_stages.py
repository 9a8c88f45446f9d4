import numpy as np

from nopad.ops.ctc.cpu.stages import STAGE_NANOSECONDS, Schedule


def test_no_launch_is_long_when_a_few_sequences_hold_most_of_the_work(use_threads):
    use_threads(1)
    costs = STAGE_NANOSECONDS * np.array([1e-6] * 100_000 + [0.9] * 100)
    launches = []

    def kernel(tasks, workers, openmp, mailbox, args):
        launches.append(args[0].sequences[tasks[0] : tasks[1]])

    Schedule(costs).run(kernel, 1)
    assert np.array_equal(np.sort(np.concatenate(launches)), np.arange(len(costs)))
    assert max(costs[sequences].sum() for sequences in launches) <= 5 * STAGE_NANOSECONDS
