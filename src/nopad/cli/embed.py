"""Embed each line of a text file with a pretrained model, as a row of an .npy file."""

import argparse
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np

from nopad.extras import require
from nopad.io.outputs import check_output, drafting
from nopad.tensors.text import as_text

_LINES_AT_A_TIME = 256
_SECONDS_BETWEEN_LOG_LINES = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a name on the Hugging Face Hub, or a folder"
    )
    parser.add_argument("file", metavar="FILE", type=Path, help="UTF-8, with a text on each line")
    parser.add_argument(
        "output", metavar="OUT", type=Path, nargs="?", help="by default FILE, ending in .npy"
    )
    parser.add_argument("--precision", choices=["full", "bfloat16", "int8"], default="full")
    parser.add_argument("--prompt", metavar="NAME", help="one of the model's own prompts")
    parser.add_argument("--force", action="store_true", help="overwrite OUT if it exists")


def run(args: argparse.Namespace) -> None:
    require("tqdm", extra="models", purpose="this command")
    if args.output is None and args.file.parent in (Path("/dev"), Path("/dev/fd")):
        raise ValueError(f"{args.file} has no name to give the output. Name an .npy file after it.")
    output = args.output or args.file.with_suffix(".npy")
    if output.suffix != ".npy":
        raise ValueError(f"{output} must end in .npy.")
    with args.file.open("rb") as source:
        check_output(output, overwrite=args.force, source=args.file)
        total = None
        if source.seekable():  # a first pass finds a bad line before any work is done
            start, total = source.tell(), sum(1 for _ in _lines(source))
            source.seek(start)
        _embed(args, _lines(source), total, output)


def _embed(args: argparse.Namespace, lines: Iterator[str], total: int | None, output: Path) -> None:
    from tqdm import tqdm

    from nopad.models import Encoder

    model = Encoder.load(args.model, precision=args.precision)
    count, width = 0, model.embed([], prompt=args.prompt).shape[1]
    pause = 0.1 if sys.stderr.isatty() else _SECONDS_BETWEEN_LOG_LINES
    header = {"descr": np.dtype(np.float32).str, "fortran_order": False}
    with (
        drafting(output, overwrite=args.force) as draft,
        draft.open("wb") as file,
        tqdm(total=total, unit="line", mininterval=pause, maxinterval=pause) as bar,
    ):
        np.lib.format.write_array_header_1_0(file, header | {"shape": (0, width)})
        while texts := list(islice(lines, _LINES_AT_A_TIME)):
            file.write(model.embed(texts, prompt=args.prompt).tobytes())
            count += len(texts)
            bar.update(len(texts))
        file.seek(0)  # the header has room for any number of rows
        np.lib.format.write_array_header_1_0(file, header | {"shape": (count, width)})
    print(f"Wrote {count:,} by {width} float32 to {output}")


def _lines(file: BinaryIO) -> Iterator[str]:
    for number, data in enumerate(file, 1):
        text = as_text(data, file.name, first_line=number)
        lines = text.removesuffix("\n").split("\n") if text else []
        # Programs disagree on whether a lone carriage return ends a line, unless it ends them all.
        if len(lines) > 1 and (number > 1 or data.endswith(b"\n")):
            raise ValueError(
                f"{file.name}: line {number} has a carriage return inside it, so it could be one "
                "row or two. Replace that with a space or a line break."
            )
        yield from lines
