"""Small seeded models of transformers, and the rule by which ours must match eager."""

import copy
import functools
import inspect

import torch
import transformers

from fi_core.testing import assert_matches
from fi_core.transformers import patch

VOCABULARY = 96
BASE = dict(
    vocab_size=VOCABULARY, hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4,
    num_key_value_heads=2, max_position_embeddings=256, pad_token_id=0, bos_token_id=1, eos_token_id=None,
)  # fmt: skip
GQA = BASE | dict(head_dim=64)
ROUTED = dict(moe_intermediate_size=32, num_experts_per_tok=2)
LATENT = BASE | ROUTED | dict(
    num_key_value_heads=4, q_lora_rank=32, kv_lora_rank=32, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128,
    n_routed_experts=4, n_group=1, topk_group=1, first_k_dense_replace=1,
)  # fmt: skip
HYBRID = GQA | dict(
    layer_types=["linear_attention", "full_attention"], linear_key_head_dim=16, linear_value_head_dim=16,
    linear_num_key_heads=2, linear_num_value_heads=2,
)  # fmt: skip
SETTINGS = {
    "llama": GQA,
    "qwen3": GQA,
    "gpt_oss": GQA | dict(sliding_window=5, num_local_experts=4, num_experts_per_tok=2),
    "gemma2": GQA | dict(sliding_window=5, attn_logit_softcapping=1.0, query_pre_attn_scalar=16),
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT,
    "mistral4": LATENT | dict(qk_nope_head_dim=64),
    "deepseek_v32": LATENT | dict(index_topk=6, index_n_heads=16, index_head_dim=128),
    "qwen3_next": HYBRID | ROUTED | dict(num_experts=4, shared_expert_intermediate_size=32),
    "qwen3_5_text": HYBRID,
    "mamba2": dict(
        vocab_size=VOCABULARY, hidden_size=64, num_hidden_layers=2, num_heads=8, head_dim=16, n_groups=1, state_size=8,
        chunk_size=8,
    ),
    "llama4_text": GQA | dict(
        attention_chunk_size=4, no_rope_layers=[1, 0], num_local_experts=2, intermediate_size_mlp=64,
    ),
    "mistral": GQA | dict(sliding_window=5),
    "granitemoe": BASE | dict(num_local_experts=4, num_experts_per_tok=2, attention_multiplier=0.5),
    "mixtral": GQA | dict(num_local_experts=4, num_experts_per_tok=2),
}  # fmt: skip
PADDINGS = {
    "none": ["111111111111"] * 3,
    "left": ["111111111111", "000001111111", "000000000001"],
    "right": ["111111111111", "111111111000", "001111111110"],
    "holes": ["111111111111", "011001110111", "100000001101"],
}


def seed_weights(model):
    """Random, so that norms, sinks and biases all matter, and exact in 16 bits."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.requires_grad_(False).named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        weight.copy_((noise * weight.shape[-1] ** -0.5 + name.endswith("norm.weight")).bfloat16().half())
    return model.eval()


@functools.cache
def _original(kind, **changes):
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(SETTINGS[kind]) | changes)
    config._attn_implementation = config._experts_implementation = "eager"
    family = type(config).__name__.removesuffix("Config").removesuffix("Text")
    return seed_weights(getattr(transformers, f"{family}ForCausalLM")(config))


def eager(kind, **changes):
    return copy.deepcopy(_original(kind, **changes))


def patched(kind, device="cpu", dtype=torch.float32):
    model = eager(kind).to(device, dtype)
    patch(model)
    return model


def prompts(padding, device="cpu"):
    mask = torch.tensor([list(map(int, row)) for row in PADDINGS[padding]])
    tokens = torch.randint(2, VOCABULARY, mask.shape, generator=torch.Generator().manual_seed(1))
    return tokens.to(device), mask.to(device)


def with_cache(model, cache):
    """The keyword has changed its name between releases."""
    names = inspect.signature(model.forward).parameters
    return {next(name for name in ("cache", "past_key_values", "cache_params") if name in names): cache}


def new_cache(model, kind):
    if kind == "static":
        return transformers.StaticCache(config=model.config, max_cache_len=24)
    return transformers.DynamicCache(config=model.config)


def stepwise_logits(model, padding, cache="dynamic"):
    """Of the tokens that are no padding: a prompt in two chunks, then three steps of decoding."""
    tokens, mask = prompts(padding, model.device)
    tokens, mask = torch.cat([tokens, tokens[:, :3]], 1), torch.cat([mask, torch.ones_like(mask[:, :3])], 1)
    state = with_cache(model, new_cache(model, cache))
    logits = [
        model(tokens[:, first:end], attention_mask=mask[:, :end], use_cache=True, **state).logits
        for first, end in ((0, 8), (8, 12), (12, 13), (13, 14), (14, 15))
    ]
    return torch.cat(logits, 1)[mask.bool()]


def _with_routers_of(exact, narrow):
    """In 16 bits a near tie may choose other experts or keys, which no tolerance covers. So replay `exact`'s."""
    choices = {}
    for name, module in exact.named_modules():
        if type(module).__name__.endswith(("Router", "Indexer")):
            choices[name] = []
            module.register_forward_hook(lambda _, __, result, name=name: choices[name].append(result))
    for model in narrow:
        for name, results in choices.items():

            def replay(_, __, own, results=iter(results)):  # noqa: B008  # one iterator for each hook
                return torch.utils._pytree.tree_map(lambda x, like: x.to(like), next(results), own)

            model.get_submodule(name).register_forward_hook(replay)


def check_against_eager(original, run, device, dtype=None, replays_routing=True):
    """`run(model)` must give eager's result: to fp32's rounding, or in 16 bits as closely as eager itself does."""
    dtype = dtype or (torch.bfloat16 if device.type == "cuda" else torch.float32)
    exact, narrow, ours = (copy.deepcopy(original).to(device, x) for x in (torch.float32, dtype, dtype))
    report = patch(ours)
    if dtype is torch.float32:
        torch.testing.assert_close(run(ours), run(exact), rtol=1e-4, atol=1e-4)
    else:
        if replays_routing:
            _with_routers_of(exact, (narrow, ours))
        expected, baseline = run(exact), run(narrow)
        # As one row: over a model's many roundings, a short row's worst error varies too much between equal runs.
        assert_matches(run(ours).flatten().to(dtype), expected.flatten(), baseline.flatten())
    return report
