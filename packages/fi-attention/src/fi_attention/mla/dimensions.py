"""The sizes of the models that use latent attention."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MLAHeadDimensions:
    """One head. With its weights absorbed, a key has `kv_lora_rank + qk_rope_head_dim` features.

    `qk_nope_head_dim` and `v_head_dim` are the sizes before absorption, which no kernel sees.
    """

    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    kv_lora_rank: int


@dataclass(frozen=True)
class MLALayerDimensions:
    """A whole layer. Tensor parallelism divides `num_heads`, so the kernels take other counts too."""

    head_dimensions: MLAHeadDimensions
    num_heads: int


deepseek_mla_dimensions = MLAHeadDimensions(qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128, kv_lora_rank=512)
smaller_mla_dimensions = MLAHeadDimensions(qk_nope_head_dim=64, qk_rope_head_dim=64, v_head_dim=128, kv_lora_rank=256)
nope_mla_dimensions = MLAHeadDimensions(qk_nope_head_dim=256, qk_rope_head_dim=0, v_head_dim=256, kv_lora_rank=512)

supported_mla_head_dimensions = [deepseek_mla_dimensions, smaller_mla_dimensions, nope_mla_dimensions]
supported_mla_layer_dimensions = [
    MLALayerDimensions(deepseek_mla_dimensions, 128),
    MLALayerDimensions(deepseek_mla_dimensions, 64),
    MLALayerDimensions(smaller_mla_dimensions, 32),
]

# The (latent, rope) pairs, which alone select a kernel.
LATENT_SIZES = tuple((head.kv_lora_rank, head.qk_rope_head_dim) for head in supported_mla_head_dimensions)
SIZES_BY_WIDTH = {sum(sizes): sizes for sizes in LATENT_SIZES}


def check_latent_sizes(names: str, latent: object, rope: object) -> None:
    """`names` says which arguments gave the two sizes."""
    if (latent, rope) not in LATENT_SIZES:
        supported = " or ".join(map(str, LATENT_SIZES))
        raise ValueError(f"{names} give the (latent, rope) sizes {(latent, rope)}, but these must be {supported}")
