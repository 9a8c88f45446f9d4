"""Fine-tune MiniLM under a CRF on CoNLL-U or column files, through transformers' Trainer.

python examples/finetune.py TRAIN TEST [--compare] [--model NAME_OR_FOLDER]
"""

import contextlib
import sys
import tempfile
from typing import Any

import torch
import transformers
from command import read_command_line
from corpus import Sentence, marks_entities, score, summary
from torch import Tensor

import nopad
from nopad import nn
from nopad.compat.transformers import unpad

MODEL, LEARNING_RATE, BATCH = "sentence-transformers/all-MiniLM-L6-v2", 1e-4, 32
NO_TAG = -100  # the collator pads labels with it

Sample = dict[str, list[int]]


class Tagger(torch.nn.Module):
    """The CRF runs over the first piece of each word, which alone has a label."""

    def __init__(self, name: str, tags: list[str]) -> None:
        super().__init__()
        self.scorer = transformers.AutoModelForTokenClassification.from_pretrained(
            name, num_labels=len(tags), ignore_mismatched_sizes=True
        )
        constraints = nopad.crf_constraints(tags) if marks_entities(tags) else None
        self.crf = nn.CRF(len(tags), batch_first=True, constraints=constraints)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> tuple[Tensor]:
        scores = self.scorer(input_ids, attention_mask=attention_mask).logits
        return (-self.crf(scores, labels, labels != NO_TAG, reduction="token_mean"),)

    def predict(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> list[list[int]]:
        scores = self.scorer(input_ids, attention_mask=attention_mask).logits
        return self.crf.decode(scores, labels != NO_TAG)


def encode(tokenizer: Any, sentence: Sentence, labels: list[int]) -> Sample:
    # A word that the tokenizer would drop, such as a lone control character, still needs its tag.
    words = [word if tokenizer.tokenize(word) else tokenizer.unk_token for word in sentence.words]
    pieces = tokenizer(words, is_split_into_words=True, verbose=False)
    if len(pieces.input_ids) > tokenizer.model_max_length:
        start = " ".join(sentence.words[:8])
        sys.exit(
            f"The sentence that begins {start!r} has {len(pieces.input_ids)} pieces, but the model "
            f"takes {tokenizer.model_max_length}. Split it."
        )
    piece_labels = [NO_TAG] * len(pieces.input_ids)
    for word, label in enumerate(labels):
        piece_labels[pieces.word_to_tokens(word).start] = label
    return {"input_ids": pieces.input_ids, "labels": piece_labels}


def fit(model: Tagger, samples: list[Sample], collate: Any, epochs: int, order: str) -> float:
    """Train, and return the seconds that it took."""
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            num_train_epochs=epochs,
            per_device_train_batch_size=BATCH,
            learning_rate=LEARNING_RATE,
            train_sampling_strategy=order,
            save_strategy="no",
            dataloader_pin_memory=torch.cuda.is_available(),
        )
        trainer = transformers.Trainer(model, settings, collate, samples)
        with contextlib.redirect_stdout(sys.stderr):  # its logs are no results
            return trainer.train().metrics["train_runtime"]


@torch.no_grad()
def predict(model: Tagger, samples: list[Sample], collate: Any) -> list[list[int]]:
    model.eval()
    batches = (collate(samples[at : at + BATCH]) for at in range(0, len(samples), BATCH))
    return [path for batch in batches for path in model.predict(**batch.to(model.scorer.device))]


def main() -> None:
    args, train, test = read_command_line(
        __doc__,
        "a file of the same kind, scored at the end",
        "the padded model, unsorted and grouped by length",
        "transformers",
        model=MODEL,
    )
    print(f"Training on {summary(train)}", file=sys.stderr)
    tags = sorted({tag for sentence in train for tag in sentence.tags})
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, add_prefix_space=True)
    collate = transformers.DataCollatorForTokenClassification(tokenizer)
    samples = [encode(tokenizer, it, [*map(tags.index, it.tags)]) for it in train]
    tests = [encode(tokenizer, it, [0] * len(it.words)) for it in test]
    runs = {"unpadded": "random"}
    if args.compare:
        runs |= {"padded": "random", "padded, grouped by length": "group_by_length"}
    for name, order in runs.items():
        torch.manual_seed(0)
        model = Tagger(args.model, tags)
        if name == "unpadded":
            unpad(model)
        seconds = fit(model, samples, collate, args.epochs, order)
        found = [[tags[tag] for tag in path] for path in predict(model, tests, collate)]
        print(f"{name}: {seconds:.1f} s, {score(test, found)}", flush=True)


if __name__ == "__main__":
    main()
