"""Convert MXNet or Paddle weights to .safetensors or .npz, or list them."""

import argparse
from pathlib import Path
from typing import Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "input", metavar="IN", type=Path, help="a .params or .pdparams file, or fluid tensors"
    )
    parser.add_argument(
        "output", metavar="OUT", type=Path, nargs="?", help="a .safetensors or .npz file to write"
    )
    parser.add_argument("--list", action="store_true", help="print the arrays that IN holds")
    parser.add_argument("--force", action="store_true", help="overwrite OUT if it exists")
    parser.add_argument(
        "--names",
        nargs="+",
        metavar="NAME",
        help="fluid only: every name in a combined file, or the files to read from a folder",
    )


def run(args: argparse.Namespace) -> None:
    from nopad.io import containers, load

    if args.output is None and not args.list:
        raise ValueError("give an output file, before any --names, or pass --list.")
    if args.output is not None:
        if args.output.exists() and args.output.samefile(args.input):
            raise ValueError(f"{args.output} is the input. Choose another output file.")
        containers.check_target(args.output, overwrite=args.force)
    arrays = load(args.input, names=args.names)
    if args.list:
        _print_table([_describe(name, value) for name, value in arrays.items()])
    if args.output is not None:
        containers.write(args.output, arrays, overwrite=args.force)
        print(f"Wrote {len(arrays)} array{'s' * (len(arrays) != 1)} to {args.output}")


def _describe(name: str, value: Any) -> list[str]:
    from nopad.io.converted import kind_of

    kind = kind_of(value)
    array = value.values if kind == "ragged" else value
    if kind == "ragged":
        kind += f", {' > '.join(str(len(level) - 1) for level in value.lod)} sequences"
    elif kind != "dense":
        kind += f", {len(value.indices)} {'values' if kind == 'csr' else 'rows'} stored"
    # A name comes from the file, and must not be able to drive the terminal.
    return [name if name.isprintable() else ascii(name), str(array.dtype), str(array.shape), kind]


def _print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
