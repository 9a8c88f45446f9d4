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
    from nopad.cpu.compiler import cache, cross
    from nopad.cpu.compiler.units import count_loaded
    from nopad.cpu.runtime.pool import the_pool

    baselines = [] if args.cpu is None else cross.baselines_of(args.cpu)
    if not cache.is_writable():
        raise OSError(f"{cache.directory()} cannot be written. Set NOPAD_CACHE_DIR to a folder.")
    logging.getLogger("nopad").setLevel(logging.ERROR)  # compiling is no news here

    # Only torch asks for gradients, so without it no backward kernel is ever needed.
    devices = [None, "cpu"] if find_spec("torch") else [None]
    passes = "forward and backward" if "cpu" in devices else "forward only, since torch is absent"
    the_pool()  # the samples are too small to start it
    for family, calls in samples.FAMILIES.items():
        print(f"Compiling {family}: {passes}", flush=True)
        for sample in calls.values():
            for dtype in samples.DTYPES:
                for device in devices:
                    samples.evaluate(sample, dtype, device)

    versions = cross.versions_in_use()
    if baselines:
        print(f"Compiling them all again for {args.cpu}, as {baselines[0].name}", flush=True)
    for baseline in baselines:  # the later ones add only what their instructions change
        cross.compile_for(baseline, versions)
    print(f"{count_loaded()} kernels are ready in {cache.directory()}")
