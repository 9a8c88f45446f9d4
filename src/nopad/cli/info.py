"""Print versions, processor, threads, cache and GPU, or check the GPU against the CPU."""

import argparse
import contextlib
import platform
from importlib import import_module, metadata
from importlib.util import find_spec

import nopad

_PACKAGES = ["numpy", "scipy", "numba", "llvmlite", "torch", "triton"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--check",
        action="store_true",
        help="compare every operator on the GPU with the CPU, and fail if they differ",
    )


def run(args: argparse.Namespace) -> int:
    from nopad.cpu.compiler import target

    gpu = _describe_gpu()  # first, since it loads torch, which sets the thread count
    facts = {
        "nopad": nopad.__version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        **{package: _version(package) for package in _PACKAGES},
        "processor": target.CPU_NAME,
        "vector width": f"{target.VECTOR_BITS} bits",
        "threads": nopad.get_num_threads(),
        "cache": _describe_cache(),
        "GPU": gpu,
    }
    for name, value in facts.items():
        print(f"{name:<14}{value}")
    if not args.check:
        return 0
    from nopad.cli.check import check_gpu

    print(flush=True)
    return 0 if check_gpu() else 1


def _version(package: str) -> str:
    with contextlib.suppress(metadata.PackageNotFoundError):
        if find_spec(package):
            return metadata.version(package)
    return "not installed"


def _describe_cache() -> str:
    from nopad.cpu.compiler import cache

    sizes = [status.st_size for status in cache.contents().values()]
    access = "" if cache.is_writable() else ", not writable"
    return f"{cache.directory()} ({len(sizes)} kernels, {sum(sizes) / 2**20:.1f} MiB{access})"


def _describe_gpu() -> str:
    if not find_spec("torch"):
        return "none, since torch is not installed"
    torch = import_module("torch")
    if not torch.cuda.is_available():
        return "none" if torch.version.cuda else "none, since this build of torch has no CUDA"
    names = map(torch.cuda.get_device_name, range(torch.cuda.device_count()))
    return f"{', '.join(names)} (CUDA {torch.version.cuda})"
