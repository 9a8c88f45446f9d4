"""What follows the last layer, as a list of steps, and those that sentence-transformers saves."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nopad.models.files import Files, Settings, Weights
from nopad.ops.linear.frozen import FrozenLinear
from nopad.ops.sequence.api import sequence_pool
from nopad.tensors.arrays import HostArray
from nopad.tensors.ragged import Ragged, shape_of
from nopad.tensors.text import read_json

Step = tuple[str, Any]
"""A name in `_STEPS`, and its setting. Both are plain enough for a pickle."""

# Each pooling with its switch in older files, and our name for it, in the order of their results.
_POOLINGS = {
    "cls": ("pooling_mode_cls_token", "first"),
    "max": ("pooling_mode_max_tokens", "max"),
    "mean": ("pooling_mode_mean_tokens", "mean"),
    "mean_sqrt_len_tokens": ("pooling_mode_mean_sqrt_len_tokens", "sqrt"),
    "weightedmean": ("pooling_mode_weightedmean_tokens", None),
    "lasttoken": ("pooling_mode_lasttoken", "last"),
}
_TORCH_ACTIVATIONS = {"Identity": None} | {
    name: name.lower() for name in ("Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")
}
_CONFIG_NAMES = "bert", "roberta", "distilbert", "xlm-roberta"  # the others are of early releases
# Each changes how the transformer is built or its texts are cut, in ways that we do not follow.
_UNREAD = "config_args", "config_kwargs", "tokenizer_args", "processor_kwargs", "processing_kwargs"
_OUTPUTS = {"feature-extraction": "last_hidden_state", "sequence-classification": "logits"}


def _pool(states: Ragged, modes: Sequence[str], skipped: int = 0) -> HostArray:
    """The first `skipped` tokens are left out, even for "cls", as in sentence-transformers 6."""
    rest, places = states, shape_of("Encoder", "states", states).positions
    if skipped:
        lengths = (states.lengths - skipped).clip(0)
        rest = Ragged.from_lengths(states.values[places >= skipped], lengths)
    pooled = []
    for mode in modes:
        if ours := _POOLINGS[mode][1]:
            pooled.append(sequence_pool(rest, ours))
            continue
        weights = places[places >= skipped, None].astype(np.float32) + 1
        total = sequence_pool(rest.with_values(weights), "sum", pad_value=1)
        pooled.append(sequence_pool(rest.with_values(rest.values * weights), "sum") / total)
    return np.concatenate(pooled, axis=1)


def _norm(rows: HostArray, setting: tuple[HostArray, HostArray, float]) -> HostArray:
    gains, shifts, epsilon = setting
    centred = rows - rows.mean(axis=1, keepdims=True)
    return centred / np.sqrt(rows.var(axis=1, keepdims=True) + epsilon) * gains + shifts


_STEPS: dict[str, Any] = {
    "linear": lambda rows, layer: layer(rows),
    "norm": _norm,
    "unit": lambda rows, least: rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(least),
    "cut": lambda rows, width: rows[:, :width],
}


def run_steps(steps: Sequence[Step], states: Ragged, skipped: int = 0) -> HostArray:
    """A row for each sequence if the first step is "pool", and else for each token."""
    rows = states.values
    for name, setting in steps:
        rows = _pool(states, setting, skipped) if name == "pool" else _STEPS[name](rows, setting)
    return rows


class Modules:
    """A model without these files has a mean of its states, as in sentence-transformers."""

    def __init__(self, files: Files) -> None:
        self._files, self._later, self.folder = files, [], "."
        self.pools_prompt = True
        path = files.find("modules.json")
        listed = [] if path is None else read_json(path)
        for number, module in enumerate(listed if isinstance(listed, list) else [listed]):
            settings = Settings(files, f"module {number} of modules.json", module)
            kind, folder = settings.get("type", str), settings.get("path", str, "") or "."
            known = [["Transformer"], ["Pooling"], ["Dense", "Normalize"]][min(number, 2)]
            name = kind.rpartition(".")[2]
            if not kind.startswith("sentence_transformers.") or name not in known:
                settings.refuse("type", f"sentence-transformers' {' or '.join(known)} there")
            if number:
                self._later.append((name, folder))
            else:
                self.folder = folder
        self.settings = files.settings("config_sentence_transformers.json")
        self.transformer = _transformer_settings(files, self.folder)

    def steps(self, width: int) -> list[Step]:
        steps: list[Step] = [] if self._later else [("pool", ["mean"])]
        for name, folder in self._later:
            settings = self._files.settings(f"{folder}/config.json", required=name != "Normalize")
            for key in ("module_input_name", "module_output_name"):
                settings.choice(key, ["sentence_embedding"], "sentence_embedding")
            if name == "Normalize":
                steps.append(("unit", 1e-12))
            elif name == "Pooling":
                steps.append(("pool", modes := _modes(settings)))
                self.pools_prompt = settings.get("include_prompt", bool, True)
                width *= len(modes)
            else:
                steps.append(("linear", self._dense(settings, folder, width)))
                width = settings.size("out_features")
        if kept := self.settings.size("truncate_dim", None):
            steps.append(("cut", kept))
        return steps

    def _dense(self, settings: Settings, folder: str, width: int) -> FrozenLinear:
        settings.forbid("use_residual")
        package, _, name = settings.get("activation_function", str, "torch.Tanh").rpartition(".")
        if not package.startswith("torch") or name not in _TORCH_ACTIVATIONS:
            settings.refuse("activation_function", f"torch's {', '.join(_TORCH_ACTIVATIONS)}")
        shape, has_bias = (settings.size("out_features"), width), settings.get("bias", bool, True)
        weights = Weights(self._files, folder).layer("linear", *shape, has_bias=has_bias)
        return FrozenLinear(*weights, activation=_TORCH_ACTIVATIONS[name])


def _transformer_settings(files: Files, folder: str) -> Settings:
    names = [f"{folder}/sentence_{name}_config.json" for name in _CONFIG_NAMES]
    settings = files.settings(next(filter(files.find, names), names[0]))
    settings.forbid(*_UNREAD, "query_length", "document_length", "query_expansion")
    output = _OUTPUTS[settings.choice("transformer_task", _OUTPUTS, "feature-extraction")]
    modalities = settings.part("modality_config")
    modalities.forbid("message")  # a chat template
    modalities.part("text").choice("method_output_name", [output], output)
    return settings


def _modes(settings: Settings) -> list[str]:
    switched = [mode for mode, (key, _) in _POOLINGS.items() if settings.get(key, bool, False)]
    modes = settings.get("pooling_mode", str | list, switched)
    modes = [modes] if isinstance(modes, str) else modes
    if not modes or any(mode not in list(_POOLINGS) for mode in modes):
        settings.refuse("pooling_mode", " or ".join(map(repr, _POOLINGS)))
    return modes
