"""Seeded attention layers of real models, with their weights absorbed, against transformers.

The model sees each whole sequence at once. We prefill most of it, then decode the rest through the paged cache.
"""

import copy
import inspect

import pytest
import torch

from attention_cases import offsets
from fi_attention import (
    BatchMLAPagedAttentionWrapper,
    append_paged_mla_kv_cache,
    get_batch_indices_positions,
    trtllm_batch_decode_with_kv_cache_mla,
)
from fi_core.testing import assert_matches
from mla_adapter_cases import HEADS, PAGE_SIZE, ints
from views import sixteen_bit

transformers = pytest.importorskip("transformers")
HIDDEN, TOP_K = 64, 32
PROMPTS, DECODES = (63, 5), 2  # the first request's decodes cross into a second page
LAYER = dict(
    hidden_size=HIDDEN, intermediate_size=32, vocab_size=8, num_hidden_layers=1, first_k_dense_replace=1,
    num_attention_heads=HEADS, num_key_value_heads=HEADS, q_lora_rank=64, pad_token_id=0,
)  # fmt: skip


def seeded(family, name, **options):
    """A model of one layer in fp32, with values that both 16-bit types hold, and the module that defines it."""
    modeling = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    config = getattr(modeling, f"{name}Config")(**LAYER, **options)
    config._attn_implementation = "eager"
    model = getattr(modeling, f"{name}Model")(config).eval().requires_grad_(False)
    for tensor in model.parameters():
        values = 1 + torch.randn(tensor.shape) / 4 if tensor.ndim == 1 else torch.randn(tensor.shape) / 8
        tensor.copy_((values * 64).round() / 64)
    return model, modeling


def watched(model, embeddings):
    """What the attention layer takes and gives, and any indices that its indexer chooses."""
    attention, seen = model.layers[0].self_attn, {}

    def note(module, args, kwargs, result):
        seen.update(inspect.signature(module.forward).bind(*args, **kwargs).arguments, out=result[0][0])

    hooks = [attention.register_forward_hook(note, with_kwargs=True)]
    if hasattr(attention, "indexer"):
        hooks.append(attention.indexer.register_forward_hook(lambda _, args, result: seen.update(indices=result[0])))
    model(inputs_embeds=embeddings[None].to(model.dtype), use_cache=False)
    for hook in hooks:
        hook.remove()
    return seen


class Absorbed:
    """Does the projections in fp32 on the CPU, and leaves the cache and attention to the library."""

    def __init__(self, model, modeling, device):
        self.layer, self.config, self.device = model.layers[0].self_attn, model.config, device
        self.latent, self.rope, self.dtype = self.config.kv_lora_rank, self.config.qk_rope_head_dim, sixteen_bit(device)
        weights = self.layer.kv_b_proj.weight.view(HEADS, -1, self.latent)
        self.key_weights, self.value_weights = weights.split([self.config.qk_nope_head_dim, self.config.v_head_dim], 1)
        self.cache = torch.full((5, PAGE_SIZE, self.latent + self.rope), torch.nan, dtype=self.dtype, device=device)
        self.table = ints([[3, 0], [4, 2]], device)
        self.kv_indptr = ints([0, 2, 4], device)

        embeddings = [torch.randn(prompt + DECODES, HIDDEN).bfloat16() for prompt in PROMPTS]
        self.seen = [watched(model, x) for x in embeddings]
        self.queries, self.keys = zip(*(self._project(modeling, seen) for seen in self.seen), strict=True)
        usual = copy.deepcopy(model).to(self.dtype)
        if hasattr(self.layer, "indexer"):  # rounding must not make it choose other keys
            choices = (seen["indices"][None] for seen in self.seen)
            usual.layers[0].self_attn.indexer.register_forward_hook(lambda *_: next(choices))
        self.usual = [watched(usual, x)["out"] for x in embeddings]

    def _project(self, modeling, seen):
        layer, hidden = self.layer, seen["hidden_states"][0]
        q = layer.q_b_proj(layer.q_a_layernorm(layer.q_a_proj(hidden))).view(len(hidden), HEADS, -1)
        q_nope, q_rope = q.split([self.config.qk_nope_head_dim, self.rope], -1)
        latent, k_rope = layer.kv_a_proj_with_mqa(hidden).split([self.latent, self.rope], -1)
        q_rope, k_rope = modeling.apply_rotary_pos_emb_interleave(
            q_rope[None], k_rope[None, :, None], *seen["position_embeddings"], unsqueeze_dim=2
        )
        q = torch.cat([torch.einsum("thd,hdc->thc", q_nope, self.key_weights), q_rope[0]], -1)
        if hasattr(modeling, "get_llama_4_attn_scale"):
            rule = (
                self.config.rope_parameters[x] for x in ("llama_4_scaling_beta", "original_max_position_embeddings")
            )
            q = q * modeling.get_llama_4_attn_scale(torch.arange(len(q))[None], *rule).view(-1, 1, 1)
        return q, torch.cat([layer.kv_a_layernorm(latent), k_rope[0, :, 0]], -1)

    def steps(self):
        """Write each step's tokens to the cache. Yields its span of each sequence, queries, q_indptr and lengths."""
        decodes = ([slice(prompt + step, prompt + step + 1) for prompt in PROMPTS] for step in range(DECODES))
        for spans in [slice(0, prompt) for prompt in PROMPTS], *decodes:
            q, keys = (joined(x, spans).to(self.device, self.dtype) for x in (self.queries, self.keys))
            q_indptr = ints(offsets([span.stop - span.start for span in spans]), self.device)
            lengths = ints([span.stop for span in spans], self.device)
            places = get_batch_indices_positions(q_indptr, lengths, len(q))
            pages = self.table.flatten(), self.kv_indptr, (lengths - 1) % PAGE_SIZE + 1
            append_paged_mla_kv_cache(*self.parts(keys), *places, *self.parts(self.cache), *pages)
            yield spans, q, q_indptr, lengths

    def parts(self, tensor):
        return tensor.split([self.latent, self.rope], -1)

    def decode(self, q, table, lengths, **options):
        sizes = self.config.qk_nope_head_dim, self.latent, self.rope
        return trtllm_batch_decode_with_kv_cache_mla(
            q, self.cache, None, *sizes, table, lengths, 2 * PAGE_SIZE, bmm1_scale=self.layer.scaling, **options
        )

    def check(self, spans, out):
        values = torch.einsum("thc,hdc->thd", out.float().cpu(), self.value_weights)
        actual = self.layer.o_proj(values.flatten(1)).to(self.dtype)
        assert_matches(actual, joined([seen["out"] for seen in self.seen], spans), joined(self.usual, spans))


def joined(sequences, spans):
    return torch.cat([sequence[span] for sequence, span in zip(sequences, spans, strict=True)])


@pytest.mark.parametrize(
    ("family", "name", "sizes"), [("deepseek_v3", "DeepseekV3", (512, 64)), ("mistral4", "Mistral4", (256, 64))]
)
def test_dense(family, name, sizes, device):
    ours = Absorbed(*seeded(family, name), device)
    assert (ours.latent, ours.rope) == sizes
    wrapper = BatchMLAPagedAttentionWrapper(ours.cache)
    for spans, q, q_indptr, lengths in ours.steps():
        if len(q) == len(PROMPTS):
            out = ours.decode(q[:, None], ours.table, lengths)[:, 0]
        else:
            layer = HEADS, *sizes, PAGE_SIZE, True, ours.layer.scaling, q.dtype, q.dtype
            wrapper.plan(q_indptr, ours.kv_indptr, ours.table.flatten(), lengths, *layer)
            out, _ = wrapper.run(*ours.parts(q), *ours.parts(ours.cache), return_lse=True)
        ours.check(spans, out)


def test_deepseek_v32_over_the_keys_that_its_indexer_chooses(device):
    ours = Absorbed(*seeded("deepseek_v32", "DeepseekV32", index_topk=TOP_K, index_n_heads=4), device)
    slots = []
    for seen, pages in zip(ours.seen, ours.table.cpu(), strict=True):
        indices = torch.nn.functional.pad(seen["indices"].long(), (0, TOP_K - seen["indices"].shape[1]), value=-1)
        is_key = (indices >= 0) & (indices <= torch.arange(len(indices))[:, None])  # a short row may name masked keys
        slots.append((pages[indices // PAGE_SIZE] * PAGE_SIZE + indices % PAGE_SIZE).where(is_key, -1).int())
    assert (slots[0][-1] >= 0).sum() == TOP_K < PROMPTS[0]
    for spans, q, q_indptr, lengths in ours.steps():
        table = joined(slots, spans).to(device)
        ours.check(spans, ours.decode(q, table, lengths, sparse_mla_top_k=TOP_K, cum_seq_lens_q=q_indptr))
