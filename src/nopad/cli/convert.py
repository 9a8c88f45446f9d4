"""Convert MXNet, Paddle or ONNX weights to .safetensors or .npz, or list them."""

import argparse
import io
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nopad.io import FormatError, OnnxArrays, load
from nopad.io.converted import containers
from nopad.io.converted.manifest import kind_of
from nopad.io.outputs import check_output
from nopad.io.paddle import program
from nopad.io.paddle.model import find_combined, find_program


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "input",
        metavar="IN",
        type=Path,
        help="a .params, .pdparams, .onnx or .safetensors file, fluid tensors, or a Paddle folder",
    )
    parser.add_argument(
        "output", metavar="OUT", type=Path, nargs="?", help="a .safetensors or .npz file to write"
    )
    parser.add_argument(
        "--list",
        action="store_true",
        help="print the arrays of IN, and any Paddle program's outline or ONNX recurrent layers",
    )
    parser.add_argument("--force", action="store_true", help="overwrite OUT if it exists")
    parser.add_argument(
        "--names",
        nargs="+",
        metavar="NAME",
        help="fluid only: every name in a combined file, or the files to read from a folder",
    )


def run(args: argparse.Namespace) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows cannot spell every name
        sys.stdout.reconfigure(errors="backslashreplace")
    if args.output is None and not args.list:
        raise ValueError("give an output file, before any --names, or pass --list.")
    if args.output is not None:
        containers.check_suffix(args.output)
        check_output(args.output, overwrite=args.force, source=args.input)
    program_path = find_program(args.input) if args.list else None
    source = args.input
    if source == program_path:
        source = find_combined(source) or source.parent
    try:
        arrays = load(source, names=args.names)
    except FormatError:
        if program_path is None or args.output or program.read(program_path).parameters:
            raise
        arrays = {}  # a program without parameters still has an outline
    if args.list:
        _print_table([_describe(name, value) for name, value in arrays.items()])
        _print_onnx_layers(arrays)
    if program_path is not None:
        _print_program(program_path, None if source.is_dir() or len(arrays) == 1 else source.name)
    if args.output is not None:
        containers.write(args.output, arrays, overwrite=args.force)
        print(f"Wrote {len(arrays)} array{'s' * (len(arrays) != 1)} to {args.output}")


def _describe(name: str, value: Any) -> list[str]:
    kind = kind_of(value)
    array = value.values if kind == "ragged" else value
    if kind == "ragged":
        kind += f", {' > '.join(str(len(level) - 1) for level in value.lod)} sequences"
    elif kind != "dense":
        kind += f", {len(value.indices)} {'values' if kind == 'csr' else 'rows'} stored"
    return [_printable(name), str(array.dtype), str(array.shape), kind]


def _print_onnx_layers(arrays: Mapping[str, object]) -> None:
    if isinstance(arrays, OnnxArrays) and arrays.graph is not None:
        from nopad.io.recurrent.onnx_layers import outline

        if lines := outline(arrays.graph, arrays):
            print("\nRecurrent layers, by prefix", *map(_printable, lines), sep="\n")


def _print_program(path: Path, params_filename: str | None) -> None:
    from nopad.compat.paddle import load_inference_model

    try:
        saved = program.read(path)
        ends = {"feed": saved.feeds, "output": saved.fetches}
    except (ModuleNotFoundError, FormatError) as error:  # the arrays are still of use
        print(f"\nThe program is not shown: {_printable(str(error))}")
        return
    print(f"\nProgram {_printable(path.name)}")
    rows = []
    for kind, names in ends.items():
        for name in names:
            dtype = shape = levels = ""
            if (variable := saved.variables.get(name)) and variable.dtype:
                # Older releases declare some integer outputs as float32.
                dtype = str(np.dtype(variable.dtype)) if kind == "feed" else ""
                shape, count = str(variable.shape), variable.levels
                levels = f"ragged, {count} level{'s' * (count > 1)}" if count else ""
            rows.append([kind, _printable(name), dtype, shape, levels])
    _print_table(rows)
    counts = Counter(
        it.type for it in saved.operations + saved.nested if it.type not in ("feed", "fetch")
    )
    print("Operators:", _printable(", ".join(f"{name} x{n}" for name, n in sorted(counts.items()))))
    try:
        load_inference_model(path, params_filename=params_filename)
    except FormatError as error:
        print(f"It does not run: {_printable(str(error).removeprefix(f'cannot load {path}: '))}")
    else:
        print("It runs with nopad.compat.paddle.load_inference_model.")


def _printable(text: str) -> str:
    """Text that comes from a file must not be able to drive the terminal."""
    return text if text.isprintable() else ascii(text)


def _print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
