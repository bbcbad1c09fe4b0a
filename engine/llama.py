"""The Llama forward pass over a flat list of tokens."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear

from twinpool.kernels.backend import Backend
from twinpool.protocol.model_config import ModelConfig

# (the layer's fused query, key and value projection, the layer's index) -> attention's output
Attend = Callable[[Tensor, int], Tensor]


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Tensor
    qkv: Tensor
    output: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor


class Llama:
    def __init__(
        self, config: ModelConfig, backend: Backend, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.config = config
        self._backend = backend
        self._dtype, self._device = dtype, device
        # Views of the model's tensors, by their names in a checkpoint. They start unfilled.
        self.weights: dict[str, Tensor] = {}
        vocab, hidden = config.vocab_size, config.hidden_size
        self._embedding = self._matrix(hidden, {"model.embed_tokens": vocab})
        self._layers = [self._layer(f"model.layers.{i}") for i in range(config.num_hidden_layers)]
        self._final_norm = self._norm("model.norm")
        tied = config.tie_word_embeddings
        self._head = self._embedding if tied else self._matrix(hidden, {"lm_head": vocab})

    def forward(self, tokens: Tensor, attend: Attend) -> Tensor:
        """The final, normalised hidden state of every token."""
        backend, eps = self._backend, self.config.rms_norm_eps
        residual = embedding(tokens, self._embedding)
        hidden = backend.rms_norm(residual, self._layers[0].attention_norm, eps)
        next_norms = [layer.attention_norm for layer in self._layers[1:]] + [self._final_norm]
        for index, (layer, next_norm) in enumerate(zip(self._layers, next_norms, strict=True)):
            hidden = linear(attend(linear(hidden, layer.qkv), index), layer.output)
            hidden = backend.add_rms_norm(hidden, residual, layer.mlp_norm, eps)
            hidden = linear(backend.silu_mul(linear(hidden, layer.gate_up)), layer.down)
            hidden = backend.add_rms_norm(hidden, residual, next_norm, eps)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return linear(hidden, self._head)

    def _layer(self, name: str) -> Layer:
        config = self.config
        hidden, inner = config.hidden_size, config.intermediate_size
        queries = config.num_attention_heads * config.head_dim
        keys = config.num_key_value_heads * config.head_dim
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"
        qkv = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys}
        return Layer(
            attention_norm=self._norm(f"{name}.input_layernorm"),
            qkv=self._matrix(hidden, qkv | {f"{attention}.v_proj": keys}),
            output=self._matrix(queries, {f"{attention}.o_proj": hidden}),
            mlp_norm=self._norm(f"{name}.post_attention_layernorm"),
            gate_up=self._matrix(hidden, {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}),
            down=self._matrix(inner, {f"{mlp}.down_proj": hidden}),
        )

    def _matrix(self, inputs: int, outputs: dict[str, int]) -> Tensor:
        """Several of a checkpoint's matrices, stacked so that one product serves them all."""
        sizes = list(outputs.values())
        stacked = torch.empty(sum(sizes), inputs, dtype=self._dtype, device=self._device)
        for name, part in zip(outputs, stacked.split(sizes), strict=True):
            self.weights[f"{name}.weight"] = part
        return stacked

    def _norm(self, name: str) -> Tensor:
        weight = torch.empty(self.config.hidden_size, dtype=self._dtype, device=self._device)
        self.weights[f"{name}.weight"] = weight
        return weight
