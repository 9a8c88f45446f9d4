"""Time each operator beside its fastest peer, after checking that the two agree.

Exits with 1 if a row is wrong. The last line names the rows that are short of their targets.
"""

import argparse
import sys
import warnings
from fnmatch import fnmatch

import numpy as np
import torch
from threadpoolctl import threadpool_limits

import nopad
from benchmarks import chart, limits, report, without_torch
from benchmarks.contest import error, errors, measure
from benchmarks.operators import (
    bag,
    calls,
    crf,
    ctc,
    decoding,
    dot,
    encoders,
    finetune,
    layers,
    pool,
    rnn,
    serving,
    take,
    transducer,
)

ROWS = {
    "cpu": {
        name: row
        for family in (
            rnn,
            serving,
            encoders,
            layers,
            finetune,
            ctc,
            transducer,
            decoding,
            crf,
            take,
            bag,
            dot,
            pool,
            calls,
        )
        for name, row in family.ROWS.items()
    },
    "cuda": rnn.GPU_ROWS | ctc.GPU_ROWS | transducer.GPU_ROWS | crf.GPU_ROWS,
}
# These take minutes, and tell little that the other rows do not. They run when they are named.
ON_REQUEST = "encoder-768-*", "encoder-*-passages"


def build(name, row, args):
    """The row's contest, once nopad's result is known to be right."""
    threads = row.threads or args.threads
    torch.manual_seed(args.seed)
    torch.set_num_threads(threads)
    nopad.set_num_threads(threads)
    # With TF32 neither side would pass the check. Both are timed with torch's default.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        contest = row.build(np.random.default_rng(args.seed))
        difference = (contest.judge or error)(contest.ours(), contest.expected)
    if not difference <= contest.tolerance:
        sys.exit(f"{name} is wrong: its error is {difference:.1e}, above {contest.tolerance:.0e}.")
    return contest


def check(name, contest):
    found = errors(contest)
    shown = (f"{peer} {found[peer]:.0e}" if peer in found else peer for peer in contest.peers)
    print(f"{name}: {'; '.join(shown)}", flush=True)
    # A row with a judge holds only nopad to its tolerance: a peer may be the less exact.
    wrong = [peer for peer, it in found.items() if not it <= contest.tolerance]
    if wrong and not contest.judge:
        sys.exit(f"{name}: {wrong[0]} computes something else.")


def run(name, row, args, process):
    contest, threads, others = build(name, row, args), row.threads or args.threads, {}
    if args.device == "cpu" and (limit := limits.timer(contest)):
        others["limit"] = limit
    if contest.is_numpy:
        others["without torch"] = process.timer(contest.ours, threads)
    with threadpool_limits(threads, "blas"):
        seconds = measure(contest, others, torch.get_device_module(args.device).synchronize)
    peer = min(contest.peers.keys() & seconds, key=seconds.get, default=None)
    return report.Result(name, row.target, peer, seconds)


def is_chosen(name, prefixes):
    if prefixes:
        return name.startswith(tuple(prefixes))
    return not any(fnmatch(name, pattern) for pattern in ON_REQUEST)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("prefixes", nargs="*", help="run the rows that start so")
    parser.add_argument("--device", choices=ROWS, default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    then = parser.add_mutually_exclusive_group()
    then.add_argument("--chart", metavar="FILE", type=chart.new_image, help="also draw a new file")
    then.add_argument("--check", action="store_true", help="time nothing: print the peers' errors")
    args = parser.parse_args()
    rows = {name: row for name, row in ROWS[args.device].items() if is_chosen(name, args.prefixes)}
    if not rows:
        parser.error(f"no row starts with {' or '.join(args.prefixes)}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    warnings.filterwarnings("ignore", "Sparse")
    if args.check:
        for name, row in rows.items():
            check(name, build(name, row, args))
        return

    results = []
    print(report.HEADER)
    with without_torch.Process() as process:
        for name, row in rows.items():
            results.append(run(name, row, args, process))
            print(results[-1], flush=True)
    results = [result for result in results if result.peer]
    short = [f"{each.name} ({each.target}x)" for each in results if each.ratio < each.target]
    print(f"\nShort of their targets: {', '.join(short) or 'none'}.")
    if args.chart and (drawn := chart.read_table("\n".join([report.HEADER, *map(str, results)]))):
        where = f"{args.threads} CPU threads" if args.device == "cpu" else "the GPU"
        chart.draw(drawn, where, args.chart)


if __name__ == "__main__":
    main()
