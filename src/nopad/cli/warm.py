"""Compile every CPU kernel into the cache, so that no later run has to."""

import argparse
import logging
from importlib.util import find_spec


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cpu",
        metavar="NAME",
        help="also compile for this processor, named as `nopad info` prints it on that machine",
    )


def run(args: argparse.Namespace) -> None:
    from nopad.cli import samples
    from nopad.cpu import cache, portable
    from nopad.cpu.pool import Pool

    baseline = None if args.cpu is None else portable.baseline_of(args.cpu)
    if not cache.is_writable():
        raise OSError(f"{cache.directory()} cannot be written. Set NOPAD_CACHE_DIR to a folder.")
    logging.getLogger("nopad").setLevel(logging.ERROR)  # compiling is no news here

    # Only torch asks for gradients, so without it no backward kernel is ever needed.
    devices = [None, "cpu"] if find_spec("torch") else [None]
    passes = "forward and backward" if "cpu" in devices else "forward only, since torch is absent"
    Pool()  # the samples are too small to start it
    for family, calls in samples.FAMILIES.items():
        print(f"Compiling {family}: {passes}", flush=True)
        for sample in calls.values():
            for dtype in samples.DTYPES:
                for device in devices:
                    samples.evaluate(sample, dtype, device)

    versions = portable.versions_in_use()
    if baseline:
        print(f"Compiling them all again for {args.cpu}, as {baseline.name}", flush=True)
        portable.compile_for(baseline, versions)
    print(f"{len(versions)} kernels are ready in {cache.directory()}")
