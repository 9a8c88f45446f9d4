"""Transformers' own models, with no padding between their embeddings and their last layer."""

from nopad.extras import require

require("torch", "transformers", extra="transformers", purpose="nopad.compat.transformers")

from nopad.compat.transformers.models import empty_model as empty_model, unpad

__all__ = ["unpad"]
