"""Cut Chinese text into words with the segmentation model of Baidu's LAC, without Paddle.

python examples/segment.py MODEL text.txt

MODEL is LAC's `seg_model` folder, which holds `model` and `conf`. It needs the paddle extra.
"""

import argparse
import io
import sys
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from nopad import Ragged
from nopad.compat.paddle import load_inference_model
from nopad.tensors.text import ENCODING, as_text, read_text

BATCH = 256


class Segmenter:
    def __init__(self, folder: Path) -> None:
        folder = folder.resolve().parent if (folder / "__model__").exists() else folder
        self.model = load_inference_model(folder / "model")
        self.normal_forms = dict(read_pairs(folder / "conf/q2b.dic"))
        self.ids = {word: int(id_) for id_, word in read_pairs(folder / "conf/word.dic")}
        if "OOV" not in self.ids:
            raise ValueError(
                f"{folder / 'conf/word.dic'} has no entry OOV, for unknown characters."
            )
        tags = read_pairs(folder / "conf/tag.dic")
        self.first_tags = [int(id_) for id_, tag in tags if tag.endswith(("B", "S"))]
        if not self.first_tags:
            raise ValueError(f"{folder / 'conf/tag.dic'} has no tag B or S, which starts a word.")

    def cut(self, lines: list[str]) -> Iterator[list[str]]:
        characters = [self.normal_forms.get(it, it) for line in lines for it in line]
        ids = np.array([self.ids.get(it, self.ids["OOV"]) for it in characters], np.int64)
        tags = self.model(Ragged.from_lengths(ids, [len(line) for line in lines]))[0]
        for line, own in zip(lines, tags, strict=True):
            cuts = sorted({0, *np.flatnonzero(np.isin(own, self.first_tags)), len(line)})
            yield [word for start, end in pairwise(cuts) for word in line[start:end].split()]


def read_pairs(path: Path) -> list[tuple[str, str]]:
    """A space is an entry too, so nothing is stripped."""
    rows = (line.split("\t") for line in read_text(path).split("\n"))
    return [(row[0], row[1]) for row in rows if len(row) == 2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path, help="the folder that holds model/ and conf/")
    parser.add_argument("text", type=Path, nargs="?", help="a sentence per line; default: stdin")
    parser.add_argument("--encoding", default=ENCODING, help="if not UTF-8: gb18030, say")
    args = parser.parse_args()
    try:
        segmenter = Segmenter(args.model)
        data = args.text.read_bytes() if args.text else sys.stdin.buffer.read()
    except (ModuleNotFoundError, OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")
    try:
        lines = io.StringIO(as_text(data, args.text or "the input", args.encoding)).readlines()
    except (LookupError, ValueError) as error:
        parser.exit(
            1, f"{error}\nFor another encoding, pass --encoding, such as gb18030 or utf-16.\n"
        )
    sys.stdout.reconfigure(encoding="utf-8")
    for start in range(0, len(lines), BATCH):
        for words in segmenter.cut([line.strip() for line in lines[start : start + BATCH]]):
            print(" ".join(words))


if __name__ == "__main__":
    main()
