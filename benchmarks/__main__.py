"""Time each operator beside its fastest peer, after checking that the two agree.

Exits with 1 if a row is wrong. The last line names the rows that are short of their targets.
"""

import argparse
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import threadpool_limits

import nopad
from benchmarks import limits, report, without_torch
from benchmarks.contest import error, measure
from benchmarks.operators import (
    bag,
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
        )
        for name, row in family.ROWS.items()
    },
    "cuda": rnn.GPU_ROWS | ctc.GPU_ROWS | transducer.GPU_ROWS | crf.GPU_ROWS,
}


def run(name, row, args, process):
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

    others = {}
    if args.device == "cpu" and (limit := limits.timer(contest)):
        others["limit"] = limit
    if contest.is_numpy:
        others["without torch"] = process.timer(contest.ours, threads)
    with threadpool_limits(threads, "blas"):
        seconds = measure(contest, others, torch.get_device_module(args.device).synchronize)
    peer = min(contest.peers, key=seconds.get, default=None)
    return report.Result(name, row.target, peer, seconds)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("prefixes", nargs="*", default=[""], help="run the rows that start so")
    parser.add_argument("--device", choices=ROWS, default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--chart", metavar="FILE", type=Path, help="also draw them in a new file")
    args = parser.parse_args()
    rows = {n: row for n, row in ROWS[args.device].items() if n.startswith(tuple(args.prefixes))}
    if not rows:
        parser.error(f"no row starts with {' or '.join(args.prefixes)}")
    if (file := args.chart) and (file.exists() or not file.suffix or not file.parent.is_dir()):
        parser.error(f"--chart must name a new .svg or .png in a folder that exists, but is {file}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    warnings.filterwarnings("ignore", "Sparse")

    results = []
    print(report.HEADER)
    with without_torch.Process() as process:
        for name, row in rows.items():
            results.append(run(name, row, args, process))
            print(results[-1], flush=True)
    results = [result for result in results if result.peer]
    short = [f"{each.name} ({each.target}x)" for each in results if each.ratio < each.target]
    print(f"\nShort of their targets: {', '.join(short) or 'none'}.")
    if args.chart:
        where = f"{args.threads} CPU threads" if args.device == "cpu" else "the GPU"
        report.draw(results, f"nopad's speed-up over the fastest peer, on {where}", args.chart)


if __name__ == "__main__":
    main()
