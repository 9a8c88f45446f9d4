"""wav2vec 2.0 or HuBERT with a CTC head, as transformers saves it."""

import numpy as np

from nopad.models.architectures import ACTIVATIONS
from nopad.models.files import Files, Settings, Weights
from nopad.models.speech.extractor import Design, Extractor, Pair
from nopad.models.speech.labels import read_labels
from nopad.models.speech.network import Network, Positions
from nopad.models.stack import NO_WINDOW, Recipe, Stack
from nopad.ops.linear.frozen import FrozenLinear

# Each would change the results in a way that we do not follow. `auto_map` names code to run.
_UNREAD = "auto_map", "add_adapter", "adapter_attn_dim", "pruned_heads", "quantization_config"
_FOR_TRAINING = "masked_spec_embed", "quantizer.", "project_q.", "project_hid."
_SAVED_AS = {"wav2vec2": "Wav2Vec2ForCTC", "hubert": "HubertForCTC"}
_POSITIONS = "encoder.pos_conv_embed.conv."
_WEIGHT_NORM = "parametrizations.weight.original0", "parametrizations.weight.original1"
_OLD_WEIGHT_NORM = "weight_g", "weight_v"


class Checkpoint:
    """Making one reads only the small files, so nothing large is fetched for a refused model."""

    def __init__(self, files: Files) -> None:
        self._config = config = files.settings("config.json", required=True)
        self._kind = config.choice("model_type", _SAVED_AS)
        config.choice("architectures", [[_SAVED_AS[self._kind]]], [_SAVED_AS[self._kind]])
        config.forbid(*_UNREAD, "conv_pos_batch_norm")
        self._width, self._heads = config.size("hidden_size"), config.size("num_attention_heads")
        self._groups = config.size("num_conv_pos_embedding_groups")
        for key in "num_attention_heads", "num_conv_pos_embedding_groups":
            if self._width % config.size(key):
                config.refuse(key, f"one that fits a width of {self._width}")
        self._channels, self._taps, self._strides = map(
            self._for_each_convolution, ("conv_dim", "conv_kernel", "conv_stride")
        )
        self._has_group_norm = config.choice("feat_extract_norm", ["group", "layer"]) == "group"
        self._epsilon = config.get("layer_norm_eps", int | float, 1e-5)
        self._early_activation, self._activation = (
            ACTIVATIONS[config.choice(key, ACTIVATIONS, "gelu")]
            for key in ("feat_extract_activation", "hidden_act")
        )
        audio = _audio_settings(files)
        self.rate: int = audio.size("sampling_rate", 16_000)
        self._standardises = audio.get("do_normalize", bool, True)
        self.labels, self.blank = read_labels(config)

    def _for_each_convolution(self, key: str) -> list[int]:
        sizes, count = self._config.get(key, list), len(self._config.get("conv_dim", list))
        if len(sizes) != max(count, 2) or not all(type(it) is int and it > 0 for it in sizes):
            self._config.refuse(key, "a number above 0 for each of two or more convolutions")
        return sizes

    def network(self, precision: str) -> Network:
        files, width = self._config.files, self._width
        weights = Weights(files, ".", f"{self._kind}.")
        head = weights.layer("lm_head", len(self.labels), width)
        projection = weights.layer("feature_projection.projection", width, self._channels[-1])
        network = Network(
            self._extractor(weights, precision),
            FrozenLinear(*projection),
            self._positions(weights),
            self._stack(weights, precision),
            FrozenLinear(*head),
        )
        for name in sorted(name for name in weights.unread if not name.startswith(_FOR_TRAINING)):
            files.refuse(f"its weight {name!r} has no place in this {self._kind} model.")
        return network

    def _extractor(self, weights: Weights, precision: str) -> Extractor:
        config, channels = self._config, self._channels
        has_bias, layers = config.get("conv_bias", bool, False), []
        norms: list[Pair | None] = []
        for at, shape in enumerate(zip(channels, [1, *channels], self._taps, strict=False)):
            name = f"feature_extractor.conv_layers.{at}"
            layers.append(weights.layer(f"{name}.conv", *shape, has_bias=has_bias))
            has_norm = at == 0 or not self._has_group_norm
            norms.append(weights.layer(f"{name}.layer_norm", shape[0]) if has_norm else None)
        group_norm = last = None
        if self._has_group_norm:
            group_norm, norms[0] = norms[0], None
        if self._kind != "hubert" or config.get("feat_proj_layer_norm", bool, True):
            last = weights.layer("feature_projection.layer_norm", channels[-1])
        design = Design(
            taps=self._taps,
            strides=self._strides,
            channels=channels[-1],
            standardises=self._standardises,
            group_norm=group_norm,
            norms=[*norms, last],
            epsilon=self._epsilon,
            activation=self._early_activation,
        )
        return Extractor.of_weights(design, layers, precision)

    def _positions(self, weights: Weights) -> Positions:
        """The filters are stored as a direction, and a length for each tap."""
        width, taps = self._width, self._config.size("num_conv_pos_embeddings")
        is_old = _POSITIONS + _OLD_WEIGHT_NORM[0] in weights.unread
        names = _OLD_WEIGHT_NORM if is_old else _WEIGHT_NORM
        lengths = weights.floats(_POSITIONS + names[0], 1, 1, taps)
        direction = weights.floats(_POSITIONS + names[1], width, width // self._groups, taps)
        factors = lengths / np.sqrt(np.square(direction).sum(axis=(0, 1), dtype=np.float64))
        bias = weights.floats(f"{_POSITIONS}bias", width)
        return Positions(direction * factors.astype(np.float32), bias, self._early_activation)

    def _stack(self, weights: Weights, precision: str) -> Stack:
        config, width = self._config, self._width
        count, units = config.size("num_hidden_layers"), config.size("intermediate_size")
        parts = {
            "qkv": ([f"attention.{it}_proj" for it in "qkv"], (width, width)),
            "attended": (["attention.out_proj"], (width, width)),
            "widen": (["feed_forward.intermediate_dense"], (units, width)),
            "narrow": (["feed_forward.output_dense"], (width, units)),
        }

        def read(product: str, layer: int) -> Pair:
            names, shape = parts[product]
            found = [weights.layer(f"encoder.layers.{layer}.{it}", *shape) for it in names]
            return np.concatenate([it[0] for it in found]), np.concatenate([it[1] for it in found])

        own = [f"layers.{at}.{it}layer_norm" for at in range(count) for it in ("", "final_")]
        norms_lead = config.get("do_stable_layer_norm", bool, False)
        names = [*own, "layer_norm"] if norms_lead else ["layer_norm", *own]
        recipe = Recipe(
            norms=np.array([weights.layer(f"encoder.{name}", width) for name in names]),
            replacing_norms=0 if norms_lead else len(names),
            epsilon=self._epsilon,
            heads=self._heads,
            activation=self._activation,
            windows=[NO_WINDOW] * count,
        )
        return Stack.of_weights(recipe, read, precision)


def _audio_settings(files: Files) -> Settings:
    """A processor now saves them inside its own file."""
    settings = files.settings("processor_config.json").part("feature_extractor")
    if not settings.values:
        settings = files.settings("preprocessor_config.json", required=True)
    usual = "Wav2Vec2FeatureExtractor"
    settings.choice("feature_extractor_type", [usual], usual)
    settings.choice("feature_size", [1], 1)
    settings.forbid("auto_map")
    return settings
