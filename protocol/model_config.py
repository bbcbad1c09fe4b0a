"""A checkpoint's config.json, reduced to what the forward pass needs.

It is read here rather than by transformers, whose import would add seconds to a worker's start.
"""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from twinpool.protocol.errors import SetupError

ARCHITECTURES = ("LlamaForCausalLM",)
# Settings that change the arithmetic, with the only value that is implemented.
FIXED_SETTINGS = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1.0,
    "quantization_config": None,
    "sliding_window": None,
}

Size = Annotated[int, Meta(gt=0)]


class Rope(Struct, frozen=True):
    rope_type: str = "default"
    rope_theta: float = 10000.0
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: Size = 8192


class ModelConfig(Struct, frozen=True):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size
    rope: Rope
    max_position_embeddings: Size = 2048
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    dtype: str = "float32"


def parse_config(raw: dict[str, Any]) -> ModelConfig:
    _refuse_unsupported(raw)
    fields = {name: value for name, value in raw.items() if value is not None}
    rope = dict(fields.get("rope_scaling") or fields.get("rope_parameters") or {})
    rope.setdefault("rope_type", rope.get("type", "default"))
    rope.setdefault("rope_theta", fields.get("rope_theta", 10000.0))
    if rope["rope_type"] not in ("default", "linear", "llama3"):
        raise SetupError(f"config.json: rope_type {rope['rope_type']!r} is not supported")
    fields["rope"] = rope
    fields.setdefault("dtype", fields.get("torch_dtype", "float32"))
    try:
        fields.setdefault("num_key_value_heads", fields["num_attention_heads"])
        fields.setdefault("head_dim", fields["hidden_size"] // fields["num_attention_heads"])
        return msgspec.convert(fields, ModelConfig)
    except KeyError as error:
        raise SetupError(f"config.json: {error} is missing") from None
    except (msgspec.ValidationError, TypeError, ZeroDivisionError) as error:
        raise SetupError(f"config.json: {error}") from None


def _refuse_unsupported(raw: dict[str, Any]) -> None:
    named = raw.get("architectures") or [raw.get("model_type")]
    if named[0] not in (*ARCHITECTURES, "llama"):
        supported = ", ".join(ARCHITECTURES)
        raise SetupError(f"the architecture {named[0]} is not supported; supported: {supported}")
    for name, implemented in FIXED_SETTINGS.items():
        if raw.get(name) not in (None, implemented):
            raise SetupError(f"config.json: {name} = {raw[name]!r} is not supported")
