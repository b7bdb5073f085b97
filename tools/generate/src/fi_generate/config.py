"""The sizes and options of a Llama-family model."""

from dataclasses import dataclass, replace
from typing import Any, Self

_SDAR_DEFAULTS = {"block_size": 4, "mask_token_id": 151669}


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3's long-context rule: slow rotations become `factor` times slower and fast ones stay as they are."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_positions: int


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A model's sizes and options."""

    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    q_heads: int
    kv_heads: int
    head_size: int
    max_positions: int
    rope_theta: float
    rope_scaling: RopeScaling | None = None
    norm_eps: float = 1e-5
    tied_embeddings: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    fp8: bool = False  # the layers' projections run in block FP8; this is a choice, and no checkpoint sets it
    # A block-diffusion model has both of these, and a causal one neither.
    block_size: int | None = None
    mask_id: int | None = None

    @property
    def qkv_sizes(self) -> list[int]:
        return [heads * self.head_size for heads in (self.q_heads, self.kv_heads, self.kv_heads)]

    @classmethod
    def from_hugging_face(cls, settings: dict[str, Any]) -> Self:
        """Read the contents of a `config.json`, refusing any model that this engine would compute wrongly."""
        from transformers import AutoConfig  # seconds to import, and random weights do without it

        family = settings.get("model_type")
        _require("model_type", family, "llama", "mistral", "qwen2", "qwen3", "sdar")
        is_sdar = family == "sdar"
        if is_sdar:  # Qwen3's layers under another mask, so the code that comes with its checkpoints is not needed
            family, settings = "qwen3", _SDAR_DEFAULTS | settings | {"model_type": "qwen3"}
        full = AutoConfig.for_model(**settings).to_dict()  # fills in the family's defaults and renames old keys
        rope = full["rope_parameters"]
        _require("hidden_act", full["hidden_act"], "silu")
        _require("rope_type", rope["rope_type"], "default", "llama3")
        _require("partial_rotary_factor", rope.get("partial_rotary_factor", 1.0), 1.0)
        _require("sliding_window", full.get("sliding_window"), None)
        _require("quantization_config", full.get("quantization_config"), None)
        _require("is_causal", is_sdar or full.get("is_causal", True), True)

        scaling = None
        if rope["rope_type"] == "llama3":
            keys = "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"
            scaling = RopeScaling(*(rope[key] for key in keys))
        attention_bias = family in ("llama", "qwen3") and full["attention_bias"]
        return cls(
            vocab_size=full["vocab_size"],
            hidden_size=full["hidden_size"],
            mlp_size=full["intermediate_size"],
            layers=full["num_hidden_layers"],
            q_heads=full["num_attention_heads"],
            kv_heads=full["num_key_value_heads"],
            head_size=full.get("head_dim") or full["hidden_size"] // full["num_attention_heads"],
            max_positions=full["max_position_embeddings"],
            rope_theta=rope["rope_theta"],
            rope_scaling=scaling,
            norm_eps=full["rms_norm_eps"],
            tied_embeddings=full["tie_word_embeddings"],
            qkv_bias=attention_bias or family == "qwen2",
            output_bias=attention_bias,
            mlp_bias=family == "llama" and full["mlp_bias"],
            qk_norm=family == "qwen3",
            block_size=full["block_size"] if is_sdar else None,
            mask_id=full["mask_token_id"] if is_sdar else None,
        )


def _require(name: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise ValueError(f"the model has {name}={value!r}, but this engine needs {' or '.join(map(repr, supported))}")


_SDAR_8B = ModelConfig(
    vocab_size=151936,
    hidden_size=4096,
    mlp_size=12288,
    layers=36,
    q_heads=32,
    kv_heads=8,
    head_size=128,
    max_positions=32768,
    rope_theta=1_000_000,
    norm_eps=1e-6,
    qk_norm=True,
    block_size=4,
    mask_id=151669,
)
SHAPES = {
    "smollm2-135m": ModelConfig(
        vocab_size=49152,
        hidden_size=576,
        mlp_size=1536,
        layers=30,
        q_heads=9,
        kv_heads=3,
        head_size=64,
        max_positions=8192,
        rope_theta=100_000,
        tied_embeddings=True,
    ),
    "llama-3.1-8b": ModelConfig(
        vocab_size=128256,
        hidden_size=4096,
        mlp_size=14336,
        layers=32,
        q_heads=32,
        kv_heads=8,
        head_size=128,
        max_positions=131072,
        rope_theta=500_000,
        rope_scaling=RopeScaling(factor=8, low_freq_factor=1, high_freq_factor=4, original_positions=8192),
    ),
    "sdar-8b": _SDAR_8B,
    # The same head size and group, and so the same attention kernels.
    "sdar-tiny": replace(
        _SDAR_8B, vocab_size=512, hidden_size=128, mlp_size=256, layers=2, q_heads=8, kv_heads=2, mask_id=500
    ),
}
