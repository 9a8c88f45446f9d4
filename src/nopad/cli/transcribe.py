"""Turn recordings into text with a pretrained model, with word times and subtitles."""

import argparse
import json
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from nopad.cli.subtitles import to_subrip
from nopad.extras import require

if TYPE_CHECKING:
    from nopad.models import Transcription

_SECONDS_BETWEEN_LOG_LINES = 30
_BAR = "{l_bar}{bar}| {n:.0f}/{total:.0f} s of audio [{elapsed}<{remaining}]"
_COUNTER = "{n:.0f} s of audio [{elapsed}]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face Hub, or a folder")
    add("files", metavar="FILE", type=Path, nargs="+", help="WAV, FLAC, Ogg or MP3, at any rate")
    add("--precision", choices=["full", "bfloat16", "int8"], default="full")
    add("--lm", metavar="FILE", type=Path, help="a language model, as an ARPA or KenLM file")
    add("--hotwords", metavar="FILE", type=Path, help="a word or phrase to favour on each line")
    add("--subtitles", metavar="FOLDER", type=Path, help="write a new .srt there for each FILE")
    add("--json", action="store_true", help="print a line of JSON for each FILE, with word times")


def run(args: argparse.Namespace) -> int:
    require("soundfile", "soxr", "tqdm", extra="speech", purpose="this command")
    from tqdm import tqdm

    from nopad.models import Recognizer
    from nopad.models.speech.audio import seconds_in

    outputs = _subtitle_files(args.files, args.subtitles) if args.subtitles else {}
    model = Recognizer.load(args.model, precision=args.precision, lm=args.lm)

    def advance(seconds: float) -> None:
        bar.total = bar.total and max(bar.total, bar.n + seconds)  # a header may be wrong
        bar.update(seconds)

    results = model.transcribe_each(args.files, hotwords=args.hotwords, progress=advance)
    total, failures, on_terminal = sum(map(seconds_in, args.files)), 0, sys.stderr.isatty()
    pause = 0.1 if on_terminal else _SECONDS_BETWEEN_LOG_LINES
    style = {"bar_format": _BAR if total else _COUNTER, "mininterval": pause, "maxinterval": pause}
    say = tqdm.write if on_terminal else print  # the first draws the bar again each time
    with tqdm(total=total or None, **style) as bar:
        for path, result in zip(args.files, results, strict=True):
            if args.json or not result.problem:
                say(_as_json(path, result) if args.json else _as_line(path, result, args.files))
                sys.stdout.flush()
            if problem := result.problem or (outputs and _write(outputs[path], result)):
                failures += 1
                line = f"nopad transcribe: {_printable(problem)}"
                say(line if on_terminal else f"\n{line}", file=sys.stderr)
    return 1 if failures else 0


def _subtitle_files(files: list[Path], folder: Path) -> dict[Path, Path]:
    if not folder.is_dir():
        raise ValueError(f"--subtitles takes a folder, and there is none named {folder}.")
    sources: dict[Path, Path] = {}
    for path in files:
        if os.path.lexists(output := folder / f"{path.stem}.srt"):
            raise FileExistsError(f"{output} exists. Move it, or choose another folder.")
        if output in sources:
            raise ValueError(
                f"{sources[output]} and {path} would both be written to {output}. Rename one."
            )
        sources[output] = path
    return {path: output for output, path in sources.items()}


def _write(output: Path, result: "Transcription") -> str | None:
    """Return what went wrong."""
    text, file = to_subrip(result.words), None
    try:
        with output.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        if file:  # it is ours, and half of it would pass for the whole
            output.unlink()
        return f"cannot write {output}: {error.strerror}."
    return None


def _as_line(path: Path, result: "Transcription", files: list[Path]) -> str:
    return _printable(f"{path}: {result.text}" if len(files) > 1 else result.text)


def _as_json(path: Path, result: "Transcription") -> str:
    words = [word._asdict() for word in result.words]
    return json.dumps({"file": str(path), **result._asdict(), "words": words})


def _printable(text: str) -> str:
    """No name or label can start a line, steer the terminal or stop the run with its encoding."""
    encoding = sys.stdout.encoding or "utf-8"
    plain = re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)
    return plain.encode(encoding, "backslashreplace").decode(encoding)
