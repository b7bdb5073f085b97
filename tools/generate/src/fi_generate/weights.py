"""Fills a model's weights, from tensors under their Hugging Face names or from a seed."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .model import Linear, Llama


def load_weights(model: Llama, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Copy each named tensor into its place. Every weight must be given, and nothing unknown."""
    unfilled = _places(model)
    for name, tensor in tensors:
        if name.endswith("rotary_emb.inv_freq") or (name == "lm_head.weight" and model.config.tied_embeddings):
            continue  # some checkpoints store what follows from the config
        place = unfilled.pop(name, None)
        if place is None:
            raise ValueError(f"the checkpoint has a weight {name} that its config gives no place to")
        if place.shape != tensor.shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but the config needs {tuple(place.shape)}")
        place.copy_(tensor)
    if unfilled:
        raise ValueError(f"the checkpoint lacks {len(unfilled)} of the model's weights, such as {min(unfilled)}")


def randomize_weights(model: Llama, seed: int = 0) -> None:
    """Draw weights on the model's device, at a scale that keeps activations near 1."""
    generator = torch.Generator(model.device).manual_seed(seed)
    for name, place in _places(model).items():
        mean = 1.0 if name.endswith("norm.weight") else 0.0
        place.normal_(mean, place.shape[-1] ** -0.5, generator=generator)


def _places(model: Llama) -> dict[str, Tensor]:
    """Map each Hugging Face name to a view of our weights, in which q, k, v and gate, up are fused."""
    if model.is_prepared:
        raise ValueError("the model's weights are final, since an engine has prepared them: set them before making one")
    config = model.config
    places = {"model.embed_tokens.weight": model.embedding, "model.norm.weight": model.final_norm}
    if not config.tied_embeddings:
        places["lm_head.weight"] = model.lm_head.weight

    def add(prefix: str, fused: Linear, **rows: int) -> None:
        for kind, tensor in ("weight", fused.weight), ("bias", fused.bias):
            if tensor is not None:
                parts = tensor.split_with_sizes(list(rows.values()))
                places.update({f"{prefix}.{name}.{kind}": part for name, part in zip(rows, parts, strict=True)})

    q_rows, k_rows, v_rows = config.qkv_sizes
    for index, layer in enumerate(model.layers):
        prefix = f"model.layers.{index}"
        places[f"{prefix}.input_layernorm.weight"] = layer.attention_norm
        places[f"{prefix}.post_attention_layernorm.weight"] = layer.mlp_norm
        for name, weight in ("q_norm", layer.q_norm), ("k_norm", layer.k_norm):
            if weight is not None:
                places[f"{prefix}.self_attn.{name}.weight"] = weight
        add(f"{prefix}.self_attn", layer.qkv, q_proj=q_rows, k_proj=k_rows, v_proj=v_rows)
        add(f"{prefix}.self_attn", layer.output, o_proj=config.hidden_size)
        add(f"{prefix}.mlp", layer.gate_up, gate_proj=config.mlp_size, up_proj=config.mlp_size)
        add(f"{prefix}.mlp", layer.down, down_proj=config.hidden_size)
    return places
