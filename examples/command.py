"""The command line that the taggers have."""

import argparse
import os
from pathlib import Path

from corpus import CorpusError, Sentence, read_corpus

from nopad.extras import require


def read_command_line(
    description: str,
    test_help: str,
    peer: str,
    peer_package: str,
    *,
    exports: bool = False,
    model: str | None = None,
) -> tuple[argparse.Namespace, list[Sentence], list[Sentence]]:
    """Return the arguments, and the training and test sentences. Exit if any is wrong."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("train", help="a CoNLL-U file, or columns from word to tag; may be gzipped")
    parser.add_argument("test", help=test_help)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--compare", action="store_true", help=f"also train {peer}")
    if exports:
        parser.add_argument(
            "--export", metavar="FILE", type=Path, help="a new file for the ONNX model"
        )
    if model:
        parser.add_argument("--model", default=model, help="a name on the hub, or a folder")
    args = parser.parse_args()
    file = args.export if exports else None
    if file and (os.path.lexists(file) or not file.parent.is_dir()):
        parser.error(f"--export must name a new file in a folder that exists, but is {file}")
    if args.epochs < 1:
        parser.error(f"--epochs must be at least 1, but is {args.epochs}")
    try:
        if args.compare:
            require(peer_package, extra="bench", purpose="--compare")
        if file:
            require("onnxscript", extra="export", purpose="--export")
        return args, read_corpus(args.train), read_corpus(args.test)
    except (CorpusError, ModuleNotFoundError) as error:
        parser.exit(1, f"{error}\n")
