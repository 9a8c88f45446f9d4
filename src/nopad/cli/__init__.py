"""The `nopad` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import logging
import sys
from collections.abc import Sequence
from importlib import import_module

import nopad

_COMMANDS = ["demo", "embed", "transcribe", "convert", "info", "warm"]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="nopad", description=nopad.__doc__)
    parser.add_argument("--version", action="version", version=f"nopad {nopad.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name in _COMMANDS:
        module = import_module(f"nopad.cli.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    logging.basicConfig(format="nopad: %(message)s")
    try:
        return args.run(args) or 0
    except (ModuleNotFoundError, MemoryError, OSError, ValueError) as error:
        print(f"nopad {args.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
