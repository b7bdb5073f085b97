"""A Qwen3 that makes the calls that mini-sglang makes, in their order and forms, against transformers' logits."""

import copy

import pytest
import torch
from compat_support import ints, offsets
from torch.nn.functional import linear

import flashinfer
from fi_core.testing import assert_matches
from flashinfer import sampling

HEADS, KV_HEADS, SIZE, LAYERS, SLOTS, VOCABULARY = 4, 2, 64, 2, 128, 100
DTYPE = torch.bfloat16


def seeded_model():
    transformers = pytest.importorskip("transformers")
    heads = dict(num_attention_heads=HEADS, num_key_value_heads=KV_HEADS, head_dim=SIZE, num_hidden_layers=LAYERS)
    config = transformers.Qwen3Config(vocab_size=VOCABULARY, hidden_size=128, intermediate_size=256, **heads)
    model = transformers.Qwen3ForCausalLM(config).requires_grad_(False)
    for weight in model.parameters():
        weight.copy_((weight + 0.2 * torch.randn_like(weight) * (weight.ndim == 1)).to(DTYPE))
    return model


class Engine:
    def __init__(self, model, device):
        angles = torch.arange(SLOTS)[:, None] * model.model.rotary_emb.inv_freq
        self.cos_sin = torch.cat([angles.cos(), angles.sin()], -1).to(device)
        self.model, self.device = copy.deepcopy(model).to(device, DTYPE), device
        self.cache = torch.full((LAYERS, 2, SLOTS, 1, KV_HEADS, SIZE), torch.nan, dtype=DTYPE, device=device)
        self.slots = torch.randperm(SLOTS, dtype=torch.int32, device=device).view(2, -1)
        space = torch.empty(8, dtype=torch.uint8, device=device)
        self.prefill = flashinfer.BatchPrefillWithPagedKVCacheWrapper(space, kv_layout="NHD", backend="fa2")
        self.decode = flashinfer.BatchDecodeWithPagedKVCacheWrapper(space, use_tensor_cores=False, backend="fa2")
        self.decode._int_workspace_buffer = self.prefill._int_workspace_buffer
        indptr, indices, ones = (ints([1] * size, device) for size in (3, SLOTS, 2))
        self.graphs = {}
        for size in 1, 2:  # they share their buffers
            self.graphs[size] = wrapper = flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(
                space, indptr_buffer=indptr[: size + 1], indices_buffer=indices, last_page_len_buffer=ones[:size]
            )
            wrapper._backend, wrapper._int_workspace_buffer = "fa2", self.prefill._int_workspace_buffer

    def plan(self, wrapper, q_lens, kv_lens):
        indices = torch.cat([self.slots[request, :length] for request, length in enumerate(kv_lens)])
        tables = offsets(kv_lens), indices, ints([1] * len(kv_lens))
        options = dict(num_qo_heads=HEADS, num_kv_heads=KV_HEADS, page_size=1, pos_encoding_mode="NONE")
        options.update(seq_lens=ints(kv_lens), q_data_type=DTYPE, kv_data_type=DTYPE, non_blocking=True)
        names = "indptr", "indices", "last_page_len"
        if isinstance(wrapper, flashinfer.BatchDecodeWithPagedKVCacheWrapper):
            wrapper.plan(**dict(zip(names, tables, strict=True)), head_dim=SIZE, data_type=DTYPE, **options)
        else:
            options.update((f"paged_kv_{name}", table) for name, table in zip(names, tables, strict=True))
            wrapper.plan(qo_indptr=offsets(q_lens), head_dim_qk=SIZE, causal=True, **options)

    def attend(self, wrapper, weights, cache, x, positions, slots):
        qkv = linear(x, torch.cat([weights.q_proj.weight, weights.k_proj.weight, weights.v_proj.weight]))
        q, k, v = qkv.split([HEADS * SIZE, KV_HEADS * SIZE, KV_HEADS * SIZE], -1)
        for rows, norm in (q, weights.q_norm), (k, weights.k_norm):
            heads = rows.view(len(x), -1, SIZE)
            flashinfer.rmsnorm(heads, norm.weight, 1e-6, out=heads)
        flashinfer.apply_rope_with_cos_sin_cache_inplace(
            positions=positions, query=q, key=k, head_size=SIZE, cos_sin_cache=self.cos_sin
        )
        cache[:, slots] = torch.stack([k, v]).view(2, -1, 1, KV_HEADS, SIZE)
        return weights.o_proj(wrapper.run(q=q.view(-1, HEADS, SIZE), paged_kv_cache=tuple(cache)).flatten(1))

    def step(self, wrapper, tokens, cached, kv_lens):
        """The logits of each request's new tokens."""
        places = [(request, at) for request, end in enumerate(kv_lens) for at in range(cached[request], end)]
        requests, positions = ints(places, self.device).T.contiguous()
        self.plan(wrapper, [end - start for start, end in zip(cached, kv_lens, strict=True)], kv_lens)
        body = self.model.model
        x, residual = body.embed_tokens(tokens.to(self.device)[requests, positions]), None
        for layer, cache in zip(body.layers, self.cache, strict=True):
            if residual is None:
                x, residual = flashinfer.rmsnorm(x, layer.input_layernorm.weight, 1e-6), x
            else:
                flashinfer.fused_add_rmsnorm(x, residual, layer.input_layernorm.weight, 1e-6)
            x = self.attend(wrapper, layer.self_attn, cache, x, positions, self.slots[requests, positions])
            flashinfer.fused_add_rmsnorm(x, residual, layer.post_attention_layernorm.weight, 1e-6)
            both = torch.cat([layer.mlp.gate_proj(x), layer.mlp.up_proj(x)], -1)
            x = layer.mlp.down_proj(flashinfer.silu_and_mul(both, out=None))
        flashinfer.fused_add_rmsnorm(x, residual, body.norm.weight, 1e-6)
        return self.model.lm_head(x), (requests.cpu(), positions.cpu())


def test_the_logits_are_those_of_transformers(device):
    model, tokens = seeded_model(), torch.randint(VOCABULARY, (2, 40))
    engine = Engine(model, device)
    expected = model(tokens).logits, model.to(DTYPE)(tokens).logits
    for wrapper, cached, lengths in [
        (engine.prefill, [0, 0], [5, 20]),
        (engine.prefill, [5, 20], [9, 33]),
        (engine.decode, [9, 33], [10, 34]),
        (engine.graphs[2], [10, 34], [11, 35]),
        (engine.graphs[1], [11], [12]),
        (engine.graphs[2], [12, 35], [13, 36]),
    ]:
        logits, places = engine.step(wrapper, tokens, cached, lengths)
        assert_matches(logits, *(x[places] for x in expected))


def test_a_tiny_temperature_is_greedy_in_every_sampler(device):
    logits = torch.randn(3, VOCABULARY, device=device)
    probs = sampling.softmax(logits, torch.full((3,), 1e-6, device=device), enable_pdl=True)
    top_k, top_p = ints([1, 5, VOCABULARY], device), torch.tensor([1e-6, 0.5, 1.0], device=device)
    tokens = [
        sampling.sampling_from_probs(probs),
        sampling.top_k_sampling_from_probs(probs, top_k),
        sampling.top_p_sampling_from_probs(probs, top_p),
        sampling.top_k_top_p_sampling_from_probs(probs, top_k, top_p),
    ]
    assert [x.tolist() for x in tokens] == [logits.argmax(-1).tolist()] * 4
    with pytest.raises(NotImplementedError, match="batch_invariant"):
        sampling.softmax(logits, batch_invariant=True)
