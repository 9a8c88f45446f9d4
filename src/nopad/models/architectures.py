"""What sets each architecture apart: its names for the weights, and a few choices."""

from collections.abc import Mapping
from typing import NamedTuple


class Architecture(NamedTuple):
    """The defaults are BERT's. In a name, {} stands for the number of a layer."""

    prefix: str  # of the base model's weights, where there is a head too
    words: str = "embeddings.word_embeddings"
    positions: str | None = "embeddings.position_embeddings"
    types: str | None = "embeddings.token_type_embeddings"
    skips_padding: bool = False  # whether positions count on from the id of the padding
    first_norm: str = "embeddings.LayerNorm"
    layer: str = "encoder.layer.{}."
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    attended: str = "attention.output.dense"
    widen: str = "intermediate.dense"
    narrow: str = "output.dense"
    norms: tuple[str, str] = ("attention.output.LayerNorm", "output.LayerNorm")
    final_norm: str | None = None  # with one, a layer's norms come before its steps, not after
    relative_bias: str | None = None
    is_modern: bool = False  # rotary positions, windows, a gate, and biases only on request
    text_head: tuple[str, str, str] = ("pooler.dense", "tanh", "classifier")
    keys: Mapping[str, str] = {}  # its own words in config.json; "" where the default always holds


_ROBERTA_HEAD = "classifier.dense", "tanh", "classifier.out_proj"
_ROBERTA = Architecture("roberta.", skips_padding=True, text_head=_ROBERTA_HEAD)

ARCHITECTURES = {
    "bert": Architecture("bert."),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "distilbert": Architecture(
        "distilbert.",
        types=None,
        layer="transformer.layer.{}.",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attended="attention.out_lin",
        widen="ffn.lin1",
        narrow="ffn.lin2",
        norms=("sa_layer_norm", "output_layer_norm"),
        text_head=("pre_classifier", "relu", "classifier"),
        keys={
            "hidden_size": "dim",
            "intermediate_size": "hidden_dim",
            "num_hidden_layers": "n_layers",
            "num_attention_heads": "n_heads",
            "hidden_act": "activation",
            "layer_norm_eps": "",
        },
    ),
    "mpnet": Architecture(
        "mpnet.",
        types=None,
        skips_padding=True,
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        attended="attention.attn.o",
        norms=("attention.LayerNorm", "output.LayerNorm"),
        relative_bias="encoder.relative_attention_bias",
        text_head=_ROBERTA_HEAD,
        keys={"pad_token_id": ""},
    ),
    "modernbert": Architecture(
        "model.",
        words="embeddings.tok_embeddings",
        positions=None,
        types=None,
        first_norm="embeddings.norm",
        layer="layers.{}.",
        qkv=("attn.Wqkv",),
        attended="attn.Wo",
        widen="mlp.Wi",
        narrow="mlp.Wo",
        norms=("attn_norm", "mlp_norm"),
        final_norm="final_norm",
        is_modern=True,
        keys={"hidden_act": "hidden_activation", "layer_norm_eps": "norm_eps"},
    ),
}
"""By the `model_type` of config.json."""

ACTIVATIONS = {"gelu": "gelu", "relu": "relu", "silu": "silu", "swish": "silu", "tanh": "tanh"}
ACTIVATIONS |= dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], "gelu_tanh")
"""From the names in config.json to ours."""
