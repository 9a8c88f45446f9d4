"""Learn to pronounce English words: embedding, 2-layer BiLSTM and CTC, with no padding."""

import argparse
from pathlib import Path

from nopad.extras import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        type=Path,
        metavar="DIR",
        help="a folder with train.txt and test.txt, plain or gzipped, each line a word and its "
        "phonemes (default: the CMU dictionary, with one word in 20 held out)",
    )
    parser.add_argument("--epochs", type=_positive, default=1, metavar="N", help="default: 1")
    parser.add_argument(
        "--compare", action="store_true", help="also time the same model on torch's own layers"
    )
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")


def run(args: argparse.Namespace) -> None:
    dictionary = [] if args.data else ["pocketsphinx"]
    require("torch", "tqdm", *dictionary, extra="demo", purpose="the demo")
    from nopad.cli.demo import lexicon, training

    device = training.usable_device(args.device)
    train, test = lexicon.read_split(args.data) if args.data else lexicon.split_cmu_dictionary()
    training.train_and_report(train, test, args.epochs, args.compare, device)


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)
