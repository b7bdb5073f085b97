"""The rows of `grow`. Each function takes a factor on one axis of a usual size."""

from collections.abc import Callable

from fi_bench.attention import Attention
from fi_bench.attention_calls import by_attention
from fi_bench.delta_prefill import prefill_row
from fi_bench.delta_step import Step, step_row
from fi_bench.groups import dllm, fp4, fp8, gemm, mla_variants, moe, moe_models, norm, rope, small_ops, top_k
from fi_bench.groups.decode import decode
from fi_bench.groups.gemm_variants import experts
from fi_bench.groups.prefill import prefill
from fi_bench.groups.quantize import quantize
from fi_bench.groups.sampling_variants import chain, renorm
from fi_bench.groups.unmask import unmask
from fi_bench.latent import Latent, Sparse
from fi_bench.mamba import mamba_row
from fi_bench.products import Product
from fi_bench.row import Row
from fi_bench.samplers import Scores, sampler

FACTOR = 10
SLACK = 1.2  # a card at its power limit slows by up to a fifth
MIB = 2**20


def describe_growth(floor: float, time: float, usual_bytes: int, large_bytes: int) -> str:
    """A floor grows by less than the size while fixed weights bound it. Under a MiB, memory counts as one."""
    memory = max(large_bytes, MIB) / max(usual_bytes, MIB)
    too_fast = {"TIME": time > SLACK * max(floor, FACTOR), "MEMORY": memory > SLACK * FACTOR}
    marks = " ".join(name for name, is_marked in too_fast.items() if is_marked)
    sizes = f"{usual_bytes / MIB:5.0f} to {large_bytes / MIB:5.0f} MiB"
    return f"floor x{floor:<5.1f} time x{time:<5.1f} memory x{memory:<5.1f} {sizes}  {marks or 'ok':11}"


def _attention(batch: int, queries: int, keys: int) -> Row:
    problem = Attention([queries] * batch, [keys] * batch, page_size=16)
    row = (decode if queries == 1 else prefill)(f"attention {batch}x({queries} on {keys})", problem)
    return by_attention(row, problem)


def _latent(kind: type[Latent], batch: int, keys: int) -> Row:
    return mla_variants.variant(f"mla {kind.__name__.lower()} {batch}x{keys}", kind([1] * batch, [keys] * batch))


GROWING: list[Callable[[int], Row]] = [
    lambda n: _attention(32 * n, 1, 2048),
    lambda n: _attention(8, 1, 8192 * n),
    lambda n: _attention(4 * n, 1024, 1024),
    lambda n: _attention(1, 4096 * n, 4096 * n),
    lambda n: dllm.extend(f"block-extend B32 1x{4096 * n}", dllm.prompts(1, 4096 * n)),
    lambda n: _latent(Latent, 32 * n, 4096),
    lambda n: _latent(Latent, 8, 8192 * n),
    lambda n: _latent(Sparse, 16 * n, 4096),
    lambda n: mla_variants.indexer_of([1] * 16 * n, [16384] * 16 * n),
    lambda n: mla_variants.indexer_of([512], [8192 * n]),
    lambda n: step_row("gdn", Step(64 * n, 32, pooled=True)),
    lambda n: prefill_row("gdn", 1, 8192 * n, 16),
    lambda n: prefill_row("gdn", 8 * n, 1024, 16),
    lambda n: mamba_row("gdn", 32 * n),
    lambda n: small_ops.merge("merge_states", 64, states=8 * n),
    lambda n: rope.fusion(rope.Step(4096 * n), has_norm=True),
    lambda n: norm.fused_add_rmsnorm(4096 * n, 4096),
    lambda n: norm.silu_and_mul(2048 * n, 14336),
    lambda n: sampler("sampling", Scores(64 * n), "logits", top_k=50, top_p=0.9),
    lambda n: renorm(Scores(64 * n), top_p=0.9),
    lambda n: chain(Scores(16 * n)),
    lambda n: top_k.top_k(64, 32768 * n, 2048),
    lambda n: unmask(4 * n),
    lambda n: quantize("nvfp4", "128x4", 2048 * n, 7168),
    lambda n: gemm.plain(Product(16, 4096 * n, 4096)),
    lambda n: fp8.block_scaled(2048 * n, 4096, 7168),
    lambda n: fp4.mxfp4(1024 * n, 4096, 4096),
    lambda n: experts(4096 * n, 7168, 2048),
    lambda n: moe.plain(4096 * n),
    lambda n: moe_models.of_model(moe_models.MODELS[0], False, 4096 * n, is_skewed=True),
]
