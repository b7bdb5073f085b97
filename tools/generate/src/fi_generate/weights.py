"""Fills a model's weights, from tensors under their Hugging Face names or from a seed."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from .model import Linear, Llama


class _Place(NamedTuple):
    """Where this rank keeps its part of a weight of `shape`."""

    part: Tensor
    shape: tuple[int, ...]
    axis: int = 0
    start: int | None = 0  # None for a bias that another rank adds to the sum

    def fill(self, whole: Tensor) -> None:
        if self.start is None:
            self.part.zero_()
        else:
            self.part.copy_(whole.narrow(self.axis, self.start, self.part.shape[self.axis]))


def load_weights(model: Llama, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Copy this rank's part of each named tensor into its place. Every weight must be given, and nothing unknown."""
    unfilled = _places(model)
    for name, tensor in tensors:
        if name.endswith("rotary_emb.inv_freq") or (name == "lm_head.weight" and model.config.tied_embeddings):
            continue  # some checkpoints store what follows from the config
        place = unfilled.pop(name, None)
        if place is None:
            raise ValueError(f"the checkpoint has a weight {name} that its config gives no place to")
        if place.shape != tensor.shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but the config needs {place.shape}")
        place.fill(tensor)
    if unfilled:
        raise ValueError(f"the checkpoint lacks {len(unfilled)} of the model's weights, such as {min(unfilled)}")


def randomize_weights(model: Llama, seed: int = 0) -> None:
    """Draw weights on the model's device, at a scale that keeps activations near 1. Ranks share the same draws."""
    generator = torch.Generator(model.device).manual_seed(seed)
    for name, place in _places(model).items():
        mean = 1.0 if name.endswith("norm.weight") else 0.0
        whole = place.part if place.part.shape == place.shape else place.part.new_empty(place.shape)
        place.fill(whole.normal_(mean, place.shape[-1] ** -0.5, generator=generator))


def _places(model: Llama) -> dict[str, _Place]:
    """Map each Hugging Face name to a view of our weights, in which q, k, v and gate, up are fused."""
    if model.is_prepared:
        raise ValueError("the model's weights are final, since an engine has prepared them: set them before making one")
    config, whole = model.config, model.whole_config
    rank, ranks = (model.ranks.rank, model.ranks.size) if model.ranks else (0, 1)
    places: dict[str, _Place] = {}

    def add_whole(name: str, weight: Tensor | None) -> None:
        if weight is not None:
            places[f"{name}.weight"] = _Place(weight, tuple(weight.shape))

    def add_rows(prefix: str, fused: Linear, names: list[str], rows: list[int], whole_rows: list[int]) -> None:
        for kind, tensor in ("weight", fused.weight), ("bias", fused.bias):
            if tensor is not None:
                for name, part, size in zip(names, tensor.split_with_sizes(rows), whole_rows, strict=True):
                    index = rank * (size // len(part)) // ranks  # neighbours share a KV head if there are too few
                    places[f"{prefix}.{name}.{kind}"] = _Place(part, (size, *part.shape[1:]), 0, index * len(part))

    def add_columns(name: str, linear: Linear) -> None:
        rows, columns = linear.weight.shape
        places[f"{name}.weight"] = _Place(linear.weight, (rows, columns * ranks), 1, rank * columns)
        if linear.bias is not None:
            places[f"{name}.bias"] = _Place(linear.bias, (rows,), 0, None if rank else 0)

    add_whole("model.embed_tokens", model.embedding)
    add_whole("model.norm", model.final_norm)
    add_whole("lm_head", None if config.tied_embeddings else model.lm_head.weight)
    for index, layer in enumerate(model.layers):
        prefix = f"model.layers.{index}"
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        add_whole(f"{prefix}.input_layernorm", layer.attention_norm)
        add_whole(f"{prefix}.post_attention_layernorm", layer.mlp_norm)
        add_whole(f"{attention}.q_norm", layer.q_norm)
        add_whole(f"{attention}.k_norm", layer.k_norm)
        add_rows(attention, layer.qkv, ["q_proj", "k_proj", "v_proj"], config.qkv_sizes, whole.qkv_sizes)
        add_columns(f"{attention}.o_proj", layer.output)
        add_rows(mlp, layer.gate_up, ["gate_proj", "up_proj"], [config.mlp_size] * 2, [whole.mlp_size] * 2)
        add_columns(f"{mlp}.down_proj", layer.down)
    return places
