"""`Encoder`: a pretrained text encoder, for embeddings, classes and tags."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, pairwise, tee
from typing import Any

import numpy as np

from nopad.cpu.formats import FORMATS
from nopad.cpu.runtime import memory
from nopad.cpu.runtime.threads import get_num_threads
from nopad.extras import require
from nopad.models.checkpoint import Checkpoint
from nopad.models.embeddings import Embeddings
from nopad.models.files import Files
from nopad.models.heads import Modules, Step, run_steps
from nopad.models.spans import Span, spans_of, windows
from nopad.models.stack import Stack
from nopad.models.texts import Tokenizer, Tokens
from nopad.models.tokenizer_files import read_tokenizer
from nopad.tensors.arrays import ArrayT, HostArray, like, to_host
from nopad.tensors.checks import (
    as_integers,
    check_choice,
    check_pickle_version,
    check_shape,
    first_outside,
)
from nopad.tensors.offsets import narrow
from nopad.tensors.ragged import Ragged, check_ragged, shape_of
from nopad.tensors.shape import Shape
from nopad.tensors.text import FilePath
from nopad.torch_bridge.forms import uncompiled

_PICKLE_VERSION = 1
_TOKENS_PER_THREAD = 768  # in a batch
_SAVED_AS = {"classify": "ForSequenceClassification", "tag": "ForTokenClassification"}


class Encoder:
    """BERT, RoBERTa, XLM-RoBERTa, DistilBERT, MPNet or ModernBERT, for inference on a CPU.

    Get one from `load`. A text's results have the same bits in any batch. Threads may share a
    model, and its pickle needs none of the files that it came from.

    Attributes:
        labels: The names of the columns of `classify`, or of the tags that `tag` reads.
        prompts: By name, the texts that `embed` can put before each input.
    """

    __module__ = "nopad.models"  # pickles name the public path, which never moves

    labels: tuple[str, ...]
    prompts: Mapping[str, str]
    _name: str
    _embeddings: Embeddings
    _stack: Stack
    _tokenizer: Tokenizer | None
    _heads: dict[str, list[Step]]  # by the method that uses each
    _default_prompt: str | None
    _pools_prompt: bool

    def __init__(self, *_: object, **__: object) -> None:
        raise TypeError("Encoder: call Encoder.load(name_or_folder) to get one.")

    @classmethod
    def load(cls, name_or_folder: FilePath, *, precision: str = "full") -> "Encoder":
        """Read a model that transformers or sentence-transformers saved. No code of it is run.

        Args:
            name_or_folder: A folder, or else a name on the Hugging Face Hub.
            precision: Of the operands of the layers' products: "full", "bfloat16" or "int8".

        Raises:
            nopad.io.FormatError: If the model has anything that would be misread.
        """
        packages = "huggingface_hub", "ml_dtypes", "safetensors", "tokenizers"
        require(*packages, extra="models", purpose="Encoder")
        check_choice("Encoder.load", "precision", precision, FORMATS)
        self, files = cls.__new__(cls), Files(name_or_folder)
        modules = Modules(files)
        checkpoint = Checkpoint(files, modules.folder)
        self._name, self._embeddings = files.name, checkpoint.embeddings()
        self._tokenizer = read_tokenizer(
            files, modules.folder, modules.transformer, self._embeddings.longest
        )
        self._heads, self.labels = checkpoint.heads()
        self._heads["embed"] = modules.steps(checkpoint.width)
        prompts = modules.settings.part("prompts")
        self.prompts = {name: prompts.get(name, str) for name in prompts.values}
        self._default_prompt = modules.settings.choice(
            "default_prompt_name", [None, *self.prompts], None
        )
        self._pools_prompt, self._stack = modules.pools_prompt, checkpoint.stack(precision)
        return self

    @uncompiled
    def __call__(self, ids: Ragged[ArrayT], *, token_types: Ragged | None = None) -> Ragged[ArrayT]:
        """The last layer's states, `(tokens, width)` in float32, for the innermost sequences.

        Args:
            ids: With the special tokens, as `tokenize` gives them.
            token_types: In the same sequences. None stands for zeros.
        """
        op, table = "Encoder", self._embeddings
        check_ragged(op, "ids", ids)
        shape, types = shape_of(op, "ids.offsets", ids), None
        values = _indices("ids", ids, len(table.words))
        if shape.longest > table.longest:
            raise ValueError(
                f"{op}: sequence {shape.lengths.argmax()} of ids has {shape.longest} tokens, but "
                f"the model reads at most {table.longest}. Shorten it, as tokenize does."
            )
        if token_types is not None:
            check_ragged(op, "token_types", token_types)
            if not np.array_equal(to_host(token_types.offsets), shape.offsets):
                raise ValueError(f"{op}: token_types must have the same lengths as ids.")
            types = _indices(
                "token_types", token_types, 1 if table.types is None else len(table.types)
            )
        return ids.with_values(like(self._states(values, types, shape), ids.values))

    def _states(self, ids: HostArray, types: HostArray | None, shape: Shape) -> HostArray:
        batch = _TOKENS_PER_THREAD * get_num_threads()
        if len(ids) <= 2 * batch + shape.longest:
            return self._stack(self._embeddings(ids, types, shape), shape)
        # In parts, so that only the result grows with the input.
        states = memory.empty((len(ids), self._stack.width), np.float32)
        cuts = np.searchsorted(shape.offsets, [*range(0, len(ids), batch), len(ids)])
        for first, last in pairwise(np.unique(cuts)):
            (own,), rows = narrow([shape.offsets], first, last)
            part = Shape("Encoder", "ids.offsets", own, int(own[-1]))
            states[rows] = self._states(ids[rows], None if types is None else types[rows], part)
        return states

    def tokenize(self, texts: Iterable[str]) -> Ragged[HostArray]:
        """The ids of each text, with the special tokens, and shortened as in `embed`."""
        tokenizer, checked = self._tokenizer_for("tokenize"), _texts("tokenize", texts)
        return _joined([tokenizer(*text).ids for text in checked])

    def embed(self, texts: Iterable[str], *, prompt: str | None = None) -> HostArray:
        """`(texts, width)`: pooled, projected and normalised as the model's own files say.

        Args:
            texts: Any number. Each is shortened to the model's longest input.
            prompt: One of the names in `prompts`. None is the model's default, if it has one.
        """
        tokenizer, checked = self._tokenizer_for("embed"), _texts("embed", texts)
        if prompt is not None and prompt not in self.prompts:
            raise ValueError(
                f"Encoder.embed: prompt is {prompt!r}, but this model names {list(self.prompts)}. "
                "Put any other prompt before each text yourself."
            )
        before, skipped = self.prompts.get(prompt or self._default_prompt or "", ""), 0
        if before and not self._pools_prompt:
            skipped = tokenizer.opening + len(tokenizer.split(before))
        tokens = (tokenizer(before + text) for (text,) in checked)
        return self._row_each("embed", tokens, len(checked), skipped)

    def classify(self, texts_or_pairs: Iterable[str | Sequence[str]]) -> HostArray:
        """`(inputs, labels)` logits. A reranker takes pairs of a query and a passage.

        Each input is shortened to the model's longest, and of a pair the longer text first.
        The model's default prompt, if it has one, goes before the first text.
        """
        tokenizer, checked = self._tokenizer_for("classify"), _texts("classify", texts_or_pairs)
        before = self.prompts.get(self._default_prompt or "", "")
        tokens = (tokenizer(before + first, *rest) for first, *rest in checked)
        return self._row_each("classify", tokens, len(checked))

    def tag(self, texts: Iterable[str]) -> list[list[Span]]:
        """The labelled spans of each text. A long one is read whole, in windows that overlap."""
        tokenizer, checked = self._tokenizer_for("tag"), _texts("tag", texts)
        room, opening = tokenizer.room(1), tokenizer.opening
        ahead, behind = tee(tokenizer.split(text) for (text,) in checked)
        every_id = (encoding.ids for encoding in ahead)
        tokens = (
            tokenizer.framed(ids[it.seen]) for ids in every_id for it in windows(len(ids), room)
        )
        batches = (
            it.with_values(run_steps(self._heads["tag"], it)) for it in self._batches(tokens)
        )
        logits, found = chain.from_iterable(batches), []
        for (text,), encoding in zip(checked, behind, strict=True):
            kept = [next(logits)[opening:][it.kept] for it in windows(len(encoding), room)]
            found.append(spans_of(text, encoding, np.concatenate(kept), self.labels))
        return found

    def _tokenizer_for(self, method: str) -> Tokenizer:
        if method in _SAVED_AS and method not in self._heads:
            raise ValueError(
                f"Encoder.{method}: {self._name} has no head for it. Load a model whose "
                f"architecture ends in {_SAVED_AS[method]}."
            )
        if self._tokenizer is None:
            raise ValueError(
                f"Encoder.{method}: {self._name} has no tokenizer.json. Save its tokenizer beside "
                "it with save_pretrained, or call the model with ids."
            )
        return self._tokenizer

    def _batches(self, sequences: Iterable[Tokens]) -> Iterator[Ragged[HostArray]]:
        """The states of some sequences at a time. There is always a batch, if only an empty one."""
        batch: list[Tokens] = []
        size, most = 0, _TOKENS_PER_THREAD * get_num_threads()
        for tokens in sequences:
            if size >= most:
                yield self._batch(batch)
                batch, size = [], 0
            batch.append(tokens)
            size += len(tokens.ids)
        yield self._batch(batch)

    def _batch(self, batch: list[Tokens]) -> Ragged[HostArray]:
        table = self._embeddings.types
        types = None if table is None or len(table) == 1 else _joined([it.types for it in batch])
        return self(_joined([it.ids for it in batch]), token_types=types)

    def _row_each(
        self, head: str, tokens: Iterable[Tokens], count: int, skipped: int = 0
    ) -> HostArray:
        done = 0
        for states in self._batches(tokens):
            rows = run_steps(self._heads[head], states, skipped)
            if not done:
                out = np.empty((count, rows.shape[1]), np.float32)
            out[done : done + len(rows)] = rows
            done += len(rows)
        return out

    def __getstate__(self) -> dict[str, Any]:
        return {
            "version": _PICKLE_VERSION,
            "name": self._name,
            "embeddings": self._embeddings._asdict(),
            "stack": self._stack.stored(),
            "tokenizer": self._tokenizer and self._tokenizer.stored(),
            "heads": self._heads,
            "labels": self.labels,
            "prompts": (self.prompts, self._default_prompt, self._pools_prompt),
        }

    def __setstate__(self, stored: dict[str, Any]) -> None:
        check_pickle_version("Encoder", stored["version"], _PICKLE_VERSION)
        self._name, self._heads, self.labels = stored["name"], stored["heads"], stored["labels"]
        self._embeddings = Embeddings(**stored["embeddings"])
        self._stack = Stack.of_stored(stored["stack"])
        self._tokenizer = stored["tokenizer"] and Tokenizer.of_stored(stored["tokenizer"])
        self.prompts, self._default_prompt, self._pools_prompt = stored["prompts"]

    def __repr__(self) -> str:
        sizes = f"layers={self._stack.count}, width={self._stack.width}"
        return f"Encoder({self._name!r}, {sizes}, precision={self._stack.precision!r})"


def _indices(name: str, given: Ragged, count: int) -> HostArray:
    values = to_host(as_integers("Encoder", name, given.values))
    check_shape("Encoder", f"{name}.values", values, "tokens")
    if (at := first_outside(values, 0, count)) is not None:
        raise IndexError(
            f"Encoder: {name}.values[{at}] is {values[at]}, but this model's are in [0, {count}). "
            "Use the tokenizer that it was trained with."
        )
    return values


def _joined(lists: list[list[int]]) -> Ragged[HostArray]:
    values = np.fromiter(chain.from_iterable(lists), np.int64)
    return Ragged.from_lengths(values, np.fromiter(map(len, lists), np.int64))


def _texts(method: str, given: Iterable[Any]) -> list[tuple[str, ...]]:
    """Each input as a tuple of texts. All are checked before any is worked on."""
    op, takes_pairs = f"Encoder.{method}", method == "classify"
    # A mapping or a table would give only its keys.
    if (
        isinstance(given, str | bytes | Mapping)
        or hasattr(given, "columns")
        or not isinstance(given, Iterable)
    ):
        raise TypeError(
            f"{op}: it takes a list of texts, not a {type(given).__name__}. Put them in one."
        )
    inputs = []
    for number, item in enumerate(given):
        is_pair = takes_pairs and isinstance(item, tuple | list | np.ndarray) and len(item) == 2
        inputs.append(tuple(item) if is_pair else (item,))
        if not all(isinstance(text, str) for text in inputs[-1]):
            expected = "a str or a pair of them" if takes_pairs else "a str"
            raise TypeError(f"{op}: input {number} must be {expected}, but is {item!r:.60}.")
        try:
            "".join(inputs[-1]).encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{op}: input {number} is not valid text ({error}).") from None
    return inputs
