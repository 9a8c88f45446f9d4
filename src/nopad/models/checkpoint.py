"""A text encoder as transformers saves it, read into embeddings, layers and a head."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from nopad.models.architectures import ACTIVATIONS, ARCHITECTURES
from nopad.models.embeddings import Embeddings
from nopad.models.files import Files, Weights
from nopad.models.heads import Step
from nopad.models.stack import NO_WINDOW, Recipe, Stack
from nopad.ops.linear.frozen import FrozenLinear
from nopad.tensors.arrays import HostArray

# Each would change the results in a way that we do not follow. `auto_map` names code to run.
_UNREAD = "auto_map", "is_decoder", "add_cross_attention", "pruned_heads", "quantization_config"
_HEAD = re.compile(r"(\w*)For(Token|Sequence)Classification")
_BUCKETS, _EXACT_BUCKETS, _FARTHEST = 32, 8, 128  # of MPNet's relative positions


class Checkpoint:
    def __init__(self, files: Files, folder: str) -> None:
        self._config = config = files.settings(f"{folder}/config.json", required=True)
        self.kind: str = config.choice("model_type", ARCHITECTURES)
        self._names = ARCHITECTURES[self.kind]
        config.forbid(*_UNREAD, "is_causal", "rope_scaling")
        if files.find(f"{folder}/adapter_config.json"):
            files.refuse("it has an adapter_config.json. Merge the adapter, and save it again.")
        if self._names.positions:
            config.choice("position_embedding_type", ["absolute"], "absolute")
        self.width, self._heads = self._size("hidden_size"), self._size("num_attention_heads")
        if self.width % (self._heads * (1 + self._names.is_modern)):
            config.refuse(
                self._key("num_attention_heads"), f"one that fits a width of {self.width}"
            )
        default = 1e-5 if self._names.is_modern else 1e-12
        self._epsilon = config.get(self._key("layer_norm_eps"), int | float, default)
        self._activation = self._activation_named(self._key("hidden_act"))
        # Only now, so that nothing large is fetched for a model that is refused.
        self._weights = Weights(files, folder, self._names.prefix)

    def _key(self, key: str) -> str:
        return self._names.keys.get(key, key)

    def _size(self, key: str) -> int:
        return self._config.size(self._key(key))

    def _activation_named(self, key: str) -> str:
        return ACTIVATIONS[self._config.choice(key, ACTIVATIONS, "gelu")]

    def _layer(self, name: str, switch: str, *shape: int) -> tuple[HostArray, HostArray]:
        """`switch` is the setting that would give it a bias, where that is optional."""
        has_bias = not self._names.is_modern or self._config.get(switch, bool, False)
        return self._weights.layer(name, *shape, has_bias=has_bias)

    def embeddings(self) -> Embeddings:
        names, weights, longest = self._names, self._weights, self._size("max_position_embeddings")
        words = weights.stored(f"{names.words}.weight", self._size("vocab_size"), self.width)
        positions = types = padding = None
        if names.positions:
            positions = weights.floats(f"{names.positions}.weight", longest, self.width)
        if names.types:
            types = weights.floats(f"{names.types}.weight", None, self.width)
        if names.skips_padding:
            padding = self._config.choice(self._key("pad_token_id"), range(min(longest - 1, 4)), 1)
            longest -= padding + 1
        words = words if words.dtype == np.float16 else words.astype(np.float32, copy=False)
        return Embeddings(words, positions, types, padding, longest)

    def stack(self, precision: str) -> Stack:
        names, count = self._names, self._size("num_hidden_layers")
        norms = [self._layer(name, "norm_bias", self.width) for name in self._norm_names(count)]
        recipe = Recipe(
            norms=np.array(norms),
            replacing_norms=1 if names.final_norm else len(norms),
            epsilon=self._epsilon,
            heads=self._heads,
            activation=self._activation,
            windows=[NO_WINDOW] * count,
        )
        if names.relative_bias:
            recipe = recipe._replace(bias=self._relative_bias(names.relative_bias))
        if names.is_modern:
            recipe = recipe._replace(**self._windows_and_turns(count))
        stack = Stack.of_weights(recipe, self._product, precision)
        layers = tuple(names.layer.format(layer) for layer in range(count))
        for name in sorted(name for name in self._weights.unread if name.startswith(layers)):
            self._config.files.refuse(f"its weight {name!r} has no place in a {self.kind} layer.")
        return stack

    def _norm_names(self, count: int) -> Iterator[str]:
        """In the order in which they act."""
        names = self._names
        own = (names.layer.format(layer) + name for layer in range(count) for name in names.norms)
        yield names.first_norm
        if names.final_norm:
            next(own)  # the embeddings' norm stands in for it
        yield from own
        if names.final_norm:
            yield names.final_norm

    def _product(self, product: str, layer: int) -> tuple[HostArray, HostArray]:
        names, width, units = self._names, self.width, self._size("intermediate_size")
        parts, switch, shape = {
            "qkv": (names.qkv, "attention_bias", (3 * width // len(names.qkv), width)),
            "attended": ([names.attended], "attention_bias", (width, width)),
            "widen": ([names.widen], "mlp_bias", (units * (1 + names.is_modern), width)),
            "narrow": ([names.narrow], "mlp_bias", (width, units)),
        }[product]
        read = [self._layer(names.layer.format(layer) + part, switch, *shape) for part in parts]
        if len(read) == 1:
            return read[0]
        return np.concatenate([it[0] for it in read]), np.concatenate([it[1] for it in read])

    def _relative_bias(self, name: str) -> HostArray:
        """Near distances have a bucket each. Beyond them, two buckets cover each doubling."""
        self._config.choice("relative_attention_num_buckets", [_BUCKETS], _BUCKETS)
        table = self._weights.floats(f"{name}.weight", _BUCKETS, self._heads)
        ahead = np.arange(-_FARTHEST, _FARTHEST + 1)
        far = _EXACT_BUCKETS + 2 * np.log2(abs(ahead).clip(1) / _EXACT_BUCKETS)
        buckets = np.where(abs(ahead) < _EXACT_BUCKETS, abs(ahead), far).astype(int)
        return table[buckets.clip(max=_BUCKETS // 2 - 1) + _BUCKETS // 2 * (ahead > 0)].T.copy()

    def _windows_and_turns(self, count: int) -> dict[str, Any]:
        config, full, sliding = self._config, "full_attention", "sliding_attention"
        every = config.size("global_attn_every_n_layers", 3)
        kinds = config.get(
            "layer_types", list, [sliding if k % every else full for k in range(count)]
        )
        if len(kinds) != count or any(kind not in (full, sliding) for kind in kinds):
            config.refuse("layer_types", f"{full!r} or {sliding!r} for each layer")
        rotary, bases = config.part("rope_parameters"), {}
        rotary.forbid(*(key for key in rotary.values if key not in (full, sliding)))
        for kind, key, base in (
            (full, "global_rope_theta", 16e4),
            (sliding, "local_rope_theta", 1e4),
        ):
            own = rotary.part(kind)
            own.choice("rope_type", ["default"], "default")
            own.forbid(*(key for key in own.values if key not in ("rope_type", "rope_theta")))
            bases[kind] = own.get("rope_theta", int | float, config.get(key, int | float, base))
        if "local_rope_theta" in config.nulls and sliding not in rotary.values:
            bases[sliding] = bases[full]
        window = config.size("local_attention", 128) // 2
        return {
            "windows": [window if kind == sliding else NO_WINDOW for kind in kinds],
            "rotary_bases": [bases[kind] for kind in kinds],
            "longest": self._size("max_position_embeddings"),
        }

    def heads(self) -> tuple[dict[str, list[Step]], tuple[str, ...]]:
        """The steps of "classify" or "tag", if the model was saved with either, and its labels."""
        names, width = self._names, self.width
        saved_as = _HEAD.search(str(self._config.values.get("architectures")))
        if saved_as is None:
            return {}, ()
        # Someone's own class may add a CRF, or pool in another way.
        if saved_as[1].lower() not in (kind.replace("-", "") for kind in ARCHITECTURES):
            self._config.refuse("architectures", "the heads of transformers' own classes")
        is_tagger = saved_as[2] == "Token"
        steps: list[Step]
        pooling, (dense, activation, last) = "cls", names.text_head
        if names.is_modern:
            pooling = self._config.choice("classifier_pooling", ["cls", "mean"], "cls")
            weights = self._layer("head.dense", "classifier_bias", width, width)
            layer = FrozenLinear(
                *weights, activation=self._activation_named("classifier_activation")
            )
            norm = *self._layer("head.norm", "norm_bias", width), self._epsilon
            steps = [("linear", layer), ("norm", norm)]
        elif is_tagger:
            steps, last = [], "classifier"
        else:
            weights = self._weights.layer(dense, width, width)
            steps = [("linear", FrozenLinear(*weights, activation=activation))]
        named = self._config.part("id2label")
        weight, bias = self._weights.layer(last, len(named.values) or None, width)
        steps.append(("linear", FrozenLinear(weight, bias)))
        numbers = map(str, range(len(bias)))
        labels = tuple(named.get(it, str) if named.values else f"LABEL_{it}" for it in numbers)
        return {"tag": steps} if is_tagger else {"classify": [("pool", [pooling]), *steps]}, labels
