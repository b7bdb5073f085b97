"""Block-diffusion attention, against the dense mask that `Case` builds from each request's positions."""

import math
from functools import partial

import pytest
import torch

import fi_core
from attention_cases import E4M3, PREFILL, RAGGED, SINGLE, Case, same_bits
from fi_attention import attention
from fi_dllm import (
    BatchBlockExtendPagedOffsetWrapper,
    BatchBlockExtendRaggedOffsetWrapper,
    batch_block_extend_cascade,
    block_extend_attention_with_offset,
    block_extend_cascade,
    sglang_style_cascade_attention,
)
from test_docs import run_examples
from wrapper_cases import CPU, CUDA, META, inputs_of, ints, tables_of

CONFIGS = {"paged": PREFILL, "ragged": RAGGED, "single": SINGLE}
WRAPPERS = {"paged": BatchBlockExtendPagedOffsetWrapper, "ragged": BatchBlockExtendRaggedOffsetWrapper}
each_kind = pytest.mark.parametrize("kind", WRAPPERS)
each_block = pytest.mark.parametrize("block", [1, 3, 4, 32, 256, 5000])
# A prefill, a request with no queries, one with no keys, a chunk, and more queries than keys.
Q_LENS, KV_LENS = (150, 0, 3, 40, 70), (150, 5, 0, 700, 20)
# The chunk's first tile of queries sees no key. The last request lies at the limit.
POSITIONS = {"q_offsets": [0, 9, 4, 1000, 2**29], "kv_offsets": [0, 2, 0, 1033, 2**29 - 7]}


def make_case(kind, device, block, q_lens=Q_LENS, kv_lens=KV_LENS, q_offsets=None, kv_offsets=None, **changes):
    """`changes` go to the config if it has such a field, and else to the case."""
    fields = {name: changes.pop(name) for name in list(changes) if name in PREFILL._fields}
    case = Case(CONFIGS[kind]._replace(mask="blocks", **fields), q_lens, kv_lens, device, block=block, **changes)
    case.given = {name: x for name, x in [("q_offsets", q_offsets), ("kv_offsets", kv_offsets)] if x is not None}
    case.kv_offsets = kv_offsets or case.kv_offsets
    case.q_offsets = q_offsets or [x + kv - q for x, kv, q in zip(case.kv_offsets, kv_lens, q_lens, strict=True)]
    return case


def given_offsets(case, device):
    return {name: torch.tensor(x, dtype=case.config.index, device=device) for name, x in case.given.items()}


def make_wrapper(kind, device, block, *graph_arguments, kv_layout="NHD", **buffers):
    return WRAPPERS[kind](torch.empty(0, device=device), kv_layout, block, *graph_arguments, **buffers)


def plan(wrapper, case, device=CPU, **options):
    config = case.config
    sizes = filter(None, (case.heads, case.kv_heads, config.size, config.page_size))
    wrapper.plan(*tables_of(case, device), *sizes, config.dtype, **given_offsets(case, device) | options)
    return wrapper


def run(wrapper, case, **options):
    return wrapper.run(*inputs_of(case), return_lse=True, **options)


def run_single(case, **options):
    [q_offset], [kv_offset] = case.q_offsets, case.kv_offsets
    return block_extend_attention_with_offset(
        case.q, case.k, case.v, case.block, q_offset, kv_offset, return_lse=True, **options
    )


def attention_calls(function):
    with fi_core.observers.list_calls() as calls:
        function()
    return [call.arguments for call in calls if call.operator.name == "attention"]


@each_block
@pytest.mark.parametrize(("q_offset", "kv_offset"), [(0, 0), (130, 0), (898, 768), (137, 7), (10, 110), (0, 6000)])
def test_one_request(block, q_offset, kv_offset, device):
    case = make_case("single", device, block, [170], [300], [q_offset], [kv_offset])
    case.expected().check(*run_single(case))


def test_one_request_starts_at_position_0_by_default(device):
    case = make_case("single", device, 4, [20], [90], [0], [0])
    case.expected().check(*block_extend_attention_with_offset(case.q, case.k, case.v, 4, return_lse=True))


def test_blocks_of_one_are_causal_bit_for_bit(device):
    case = make_case("single", device, 1, [170], [700])
    assert same_bits(run_single(case), attention(case.q, case.k, case.v, causal=True, return_lse=True))


def test_one_requests_block_size_and_offsets_compile_nothing():
    def specs_of(block, q_offset, kv_offset):
        with fi_core.dry_run("h100") as specs:
            run_single(make_case("single", CPU, block, [4], [64], [q_offset], [kv_offset]))
        return specs

    assert specs_of(32, 60, 0) == specs_of(32, 92, 0) == specs_of(4, 64, 4) == specs_of(3, 64, 4) != []


@pytest.mark.parametrize("block", [1, 3, 32])
def test_agrees_with_the_mask_of_transformers(block, device):
    transformers = pytest.importorskip("transformers")
    from transformers.masking_utils import create_causal_mask

    config, positions = transformers.LlamaConfig(attn_implementation="eager"), torch.arange(100)[None]
    bias = create_causal_mask(config, torch.empty(1, 100, 8), None, None, block_sequence_ids=positions // block)
    case = make_case("single", device, block, [37], [100])
    case.visible = lambda request, causal, rows: (bias[0, 0, 63:][rows] == 0).to(device)
    case.expected().check(*run_single(case))


@each_kind
@each_block
@pytest.mark.parametrize("given", [(), POSITIONS], ids=["defaults", "offsets"])
def test_wrappers(kind, block, given, device):
    case = make_case(kind, device, block, padding=2, **dict(given))
    wrapper, expected = make_wrapper(kind, device, block), case.expected()
    assert wrapper.dllm_block_size == block
    for tables_on in {CPU, device}:
        expected.check(*run(plan(wrapper, case, tables_on), case))


@pytest.mark.parametrize("given", [{"q_offsets": [7, 0, 0, 333, 1]}, {"kv_offsets": [5, 0, 1, 33, 2]}], ids=str)
def test_one_kind_of_offsets_alone(given, device):
    case = make_case("ragged", device, 32, **given)
    case.expected().check(*run(plan(make_wrapper("ragged", device, 32), case), case))


def test_offsets_reach_the_kernels(kernel_device):
    case = make_case("paged", kernel_device, 3, [20, 5], [70, 9], [31, 0], [4, 2])
    case.expected().check(*run(plan(make_wrapper("paged", kernel_device, 3), case), case))


@each_kind
@pytest.mark.parametrize(
    ("q_offsets", "kv_offsets"),
    [([60, 16], None), (None, [8, 4]), ([60, 12], None), ([61, 16], [1, 0]), (None, [0, 2])],
)
def test_a_step_of_small_blocks_is_one_launch(kind, q_offsets, kv_offsets):
    case = make_case(kind, CPU, 4, [4, 4], [64, 20], q_offsets, kv_offsets)
    wrapper = plan(make_wrapper(kind, CPU, 4), case)
    case.expected().check(*run(wrapper, case))
    with fi_core.dry_run("h100") as specs:
        run(wrapper, case)
    assert [spec.name for spec in specs] == ["DecodeAttention"]


@each_kind
def test_block_size_and_offsets_compile_nothing(kind):
    def specs_of(block, shift):
        case = make_case(kind, CPU, block, q_offsets=[shift] * 5, kv_offsets=[2 * shift] * 5)
        with fi_core.dry_run("h100") as specs:
            run(plan(make_wrapper(kind, CPU, block), case), case)
        return specs

    assert specs_of(3, 1) == specs_of(32, 100) == specs_of(5000, 7) != []


@each_kind
def test_wrapper_options(kind):
    case = make_case(kind, CPU, 4, kv_dtype=E4M3, soft_cap=True, layout="head_major", **POSITIONS)
    wrapper = make_wrapper(kind, CPU, 4, kv_layout="HND")
    plan(wrapper, case, sm_scale=0.2, kv_data_type=E4M3, logits_soft_cap=case.soft_cap)
    k, v = case.k.transpose(-2, -3), case.v.transpose(-2, -3)
    inputs = (case.q, (k, v)) if kind == "paged" else (case.q, k, v)
    out, lse = torch.empty_like(case.q), torch.empty(case.q.shape[:2])
    assert wrapper.run(*inputs, 0.3, q_scale=2.0, k_scale=0.25, v_scale=3.0, out=out, lse=lse) is out
    case.expected(scale=0.15, out_scale=3.0).check(out, lse)
    case.expected(scale=0.2).check(wrapper.run(*inputs))


def test_one_request_with_options():
    case = make_case("single", CPU, 4, [20], [90], [33], [2], kv_dtype=E4M3, soft_cap=True)
    out = torch.empty_like(case.q)
    results = run_single(case, sm_scale=0.3, k_scale=0.5, v_scale=3.0, logits_soft_cap=case.soft_cap, out=out)
    assert results[0] is out
    case.expected(scale=0.15, out_scale=3.0).check(*results)


@pytest.mark.parametrize(
    ("kind", "device"), [("paged", CPU), ("ragged", CPU), pytest.param("ragged", CUDA, marks=pytest.mark.gpu)], ids=str
)
def test_a_wrapper_is_planned_again_with_other_types(kind, device):
    wrapper = make_wrapper(kind, device, 32)
    for changes in {}, {"dtype": torch.bfloat16, "index": torch.int64}, {}:
        case = make_case(kind, device, 32, **POSITIONS, **changes)
        case.expected().check(*run(plan(wrapper, case, device), case))


def graph_cases(kind, device):
    """The first holds the buffers, which have room for the others."""
    room = 3000 if kind == "ragged" else 200
    for q_lens, kv_lens, given in [
        ([60] * 5, [60] * 5, {"q_offsets": [1, 2, 3, 4, 5]}),
        (Q_LENS, KV_LENS, POSITIONS),
        (Q_LENS, KV_LENS, {}),
        (Q_LENS, KV_LENS, {"kv_offsets": [5, 0, 1, 33, 2]}),
        ([1, 290, 0, 4, 4], [2000, 300, 0, 9, 0], {"q_offsets": [1999, 3, 0, 6, 0]}),
    ]:
        yield make_case(kind, device, 32, q_lens, kv_lens, padding=300 - sum(q_lens), room=room, **given)


def graph_wrapper(kind, case, buffers=("q_offsets_buf", "kv_offsets_buf")):
    offset_buffers = {name: torch.zeros(5, dtype=torch.int32, device=case.device) for name in buffers}
    return make_wrapper(kind, case.device, 32, True, *tables_of(case), **offset_buffers), offset_buffers


def replayable(call, device):
    """On the CPU a call stands for its graph: it too reads only the buffers."""
    if device.type == "cpu":
        return call
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call()
    return lambda: graph.replay() or results


@each_kind
@pytest.mark.parametrize("buffers", [("q_offsets_buf", "kv_offsets_buf"), ("q_offsets_buf",)], ids=["both", "q"])
def test_a_graph_replays_with_new_offsets(kind, buffers, device):
    first, *later = graph_cases(kind, device)
    wrapper, _ = graph_wrapper(kind, first, buffers)
    replay = replayable(partial(run, plan(wrapper, first), first), device)
    for turn, case in enumerate(later):
        plan(wrapper, case, device if turn % 2 else CPU)
        first.copy_data_from(case)
        case.expected().check(*replay())


def test_a_graph_follows_offsets_written_into_its_buffers(device):
    case = next(graph_cases("paged", device))
    wrapper, buffers = graph_wrapper("paged", case)
    replay = replayable(partial(run, plan(wrapper, case), case), device)
    for name, values in POSITIONS.items():
        buffers[f"{name}_buf"].copy_(ints(*values))
        setattr(case, name, values)
    case.expected().check(*replay())


def test_graph_mode_without_offset_buffers_serves_only_the_defaults():
    first, with_offsets, case, with_kv_offsets, _ = graph_cases("ragged", CPU)
    wrapper, _ = graph_wrapper("ragged", first, ())
    plan(wrapper, case)
    for name, refused in ("q_offsets", with_offsets), ("kv_offsets", with_kv_offsets):
        with pytest.raises(ValueError, match=f"^{name} is given, but in graph mode needs {name}_buf"):
            plan(wrapper, refused)
    case.expected().check(*run(wrapper, case))
    wrapper, _ = graph_wrapper("ragged", first, ["kv_offsets_buf"])
    for each in with_kv_offsets, case:
        each.expected().check(*run(plan(wrapper, each), each))


@each_block
@pytest.mark.parametrize("prefix", [None, 0, 37, 256, 600])
def test_a_cascade_equals_one_call(block, prefix, device):
    start = prefix or 0
    case = make_case("single", device, block, [70], [start + 90], [start])
    earlier = (None, None) if prefix is None else (case.k[:start], case.v[:start])
    results = block_extend_cascade(case.q, case.k[start:], case.v[start:], *earlier, block, return_lse=True)
    case.expected().check(*results)


class Cascade:
    """Requests with a paged prefix and ragged current keys, which may lie anywhere."""

    def __init__(self, device, block, prefix_lens=(37, 0, 600, 64), q_offsets=None, kv_offsets=None, **changes):
        q_lens, starts = [70, 33, 4, 0], q_offsets or list(prefix_lens)
        self.prefix = make_case("paged", device, block, q_lens, prefix_lens, starts, **changes)
        self.current = make_case("ragged", device, block, q_lens, [70, 40, 4, 3], starts, kv_offsets or starts)
        self.current.q, self.soft_cap = self.prefix.q, self.prefix.soft_cap
        given = {"q_offsets": q_offsets, "kv_offsets": kv_offsets}
        self.offsets = {name: ints(*x).to(device) for name, x in given.items() if x}
        (q_indptr, *pages), (_, kv_indptr) = tables_of(self.prefix), tables_of(self.current)
        self.arguments = [*inputs_of(self.current), q_indptr, kv_indptr, (self.prefix.k, self.prefix.v), *pages]

    def expected(self, prefix_scales=(1, 1), **options):
        """That of one request for each, which holds both its sets of keys."""
        parts = self.prefix, self.current
        kv_lens = [sum(lengths) for lengths in zip(*(part.kv_lens for part in parts), strict=True)]
        whole = make_case("ragged", self.prefix.device, 1, self.prefix.q_lens, kv_lens)
        owners = torch.cat([torch.arange(4).repeat_interleave(torch.tensor(part.kv_lens)) for part in parts])
        whole.keys, whole.values = (
            torch.cat([getattr(self.prefix, name).float() * scale, getattr(self.current, name).float()])[
                owners.argsort(stable=True)
            ]
            for name, scale in zip(("keys", "values"), prefix_scales, strict=True)
        )
        whole.q, whole.soft_cap = self.prefix.q, self.soft_cap
        whole.visible = lambda *arguments: torch.cat([part.visible(*arguments) for part in parts], 1)
        return whole.expected(**options)


@each_block
@pytest.mark.parametrize(
    "given",
    [{}, {"q_offsets": [20, 5, 900, 0]}, {"kv_offsets": [50, 40, 590, 0]},
     {"q_offsets": [0, 5, 300, 1], "kv_offsets": [37, 60, 600, 0]}],
    ids=lambda given: "-".join(given) or "defaults",
)  # fmt: skip
def test_a_batch_cascade_keeps_the_rule_on_both_sets_of_keys(block, given, device):
    cascade = Cascade(device, block, **given)
    results = batch_block_extend_cascade(*cascade.arguments, 16, block, **cascade.offsets, return_lse=True)
    cascade.expected().check(*results)


@pytest.mark.parametrize("given", [{}, {"q_offsets": [20, 5, 900, 0]}], ids=["defaults", "offsets"])
def test_a_batch_cascade_with_no_prefix(given, device):
    cascade = Cascade(device, 32, [0] * 4, **given)
    results = batch_block_extend_cascade(*cascade.arguments[:5], dllm_block_size=32, **cascade.offsets, return_lse=True)
    cascade.expected().check(*results)


def test_a_cascades_graph_follows_its_prefix_lengths(device):
    first, later = (Cascade(device, 32, lengths, room=60) for lengths in ([37, 0, 600, 64], [0, 500, 3, 16]))
    replay = replayable(partial(batch_block_extend_cascade, *first.arguments, 16, 32, return_lse=True), device)
    first.prefix.copy_data_from(later.prefix)
    first.current.copy_data_from(later.current)
    for table, source in zip(first.arguments[6:], later.arguments[6:], strict=True):
        table.copy_(source)
    later.expected().check(*replay())


@pytest.mark.parametrize("has_prefix", [True, False])
def test_the_sglang_cascade_shows_every_key(has_prefix, device):
    cascade = Cascade(device, 5000) if has_prefix else Cascade(device, 5000, [0] * 4)
    arguments = cascade.arguments[: None if has_prefix else 5]
    cascade.expected().check(*sglang_style_cascade_attention(*arguments, return_lse=True))


@pytest.mark.parametrize(
    ("attend", "block"),
    [(sglang_style_cascade_attention, 5000), (partial(batch_block_extend_cascade, dllm_block_size=4), 4)],
    ids=["sglang", "blocks"],
)
def test_cascade_options(attend, block):
    cascade = Cascade(CPU, block, kv_dtype=E4M3, soft_cap=True)
    out = torch.empty_like(cascade.prefix.q)
    attend = partial(attend, *cascade.arguments, sm_scale=0.2, logits_soft_cap=cascade.soft_cap, out=out)
    assert attend(prefix_k_scale=0.5, prefix_v_scale=2.0) is out
    cascade.expected((0.5, 2), scale=0.2).check(out)
    cascade.expected(scale=0.1, out_scale=2.0).check(attend(k_scale=0.5, v_scale=2.0))


def test_a_cascade_of_one_request_with_options():
    case = make_case("single", CPU, 4, [20], [90], kv_dtype=E4M3, soft_cap=True)
    current = (case.k[70:].half() * 0.5, case.v[70:].half() * 2)
    options = dict(logits_soft_cap=case.soft_cap, prefix_k_scale=0.5, prefix_v_scale=2.0)
    out = block_extend_cascade(case.q, *current, case.k[:70], case.v[:70], 4, 0.2, **options)
    case.expected(scale=0.1, out_scale=2.0).check(out)


def test_a_cascade_reads_the_callers_keys_where_they_are():
    cascade = Cascade(CPU, 32)
    calls = attention_calls(partial(batch_block_extend_cascade, *cascade.arguments))
    assert [call["k"].data_ptr() for call in calls] == [part.k.data_ptr() for part in (cascade.prefix, cascade.current)]


@pytest.mark.gpu
def test_nothing_waits_for_the_gpu():
    case, cascade = next(graph_cases("paged", CUDA)), Cascade(CUDA, 32)
    single, wrapper = make_case("single", CUDA, 32, [70], [90], [9], [2]), graph_wrapper("paged", case)[0]
    tables, on_host = tables_of(case), given_offsets(case, CPU)
    calls = [
        partial(run_single, single),
        partial(batch_block_extend_cascade, *cascade.arguments),
        partial(wrapper.plan, *tables, 8, 2, 128, 16),
        partial(wrapper.plan, *tables, 8, 2, 128, 16, **on_host),
        partial(run, wrapper, case),
    ]
    try:
        for mode in "default", "error":  # the first round loads the kernels
            torch.cuda.set_sync_debug_mode(mode)
            results = [call() for call in calls]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    case.expected().check(*results[-1])


@pytest.mark.gpu
def test_a_negative_offset_on_the_gpu_fails_only_its_request():
    case = make_case("ragged", CUDA, 32, **POSITIONS)
    expected, bad = case.expected(), given_offsets(case, CUDA)
    bad["kv_offsets"][3] = -1
    results = run(plan(make_wrapper("ragged", CUDA, 32), case, **bad), case)
    with pytest.raises(ValueError, match="kv_offsets"):
        fi_core.check_errors(wait=True)
    expected.out[case.rows_of(3)] = expected.lse[case.rows_of(3)] = math.nan
    expected.check(*results)


@each_kind
def test_a_refused_plan_changes_nothing(kind):
    case, other = make_case(kind, CPU, 4, **POSITIONS), make_case(kind, CPU, 4, [2, 2], [9, 9])
    wrapper = plan(make_wrapper(kind, CPU, 4), case)
    for error, message, options in [
        (ValueError, r"q_offsets\[1\] is -1", {"q_offsets": ints(0, -1)}),
        (ValueError, r"kv_offsets\[0\] is 4294967296", {"kv_offsets": torch.tensor([2**32, 0])}),
        (ValueError, "q_offsets has shape", {"q_offsets": ints(0)}),
        (ValueError, "kv_offsets has dtype", {"kv_offsets": torch.zeros(2)}),
        (ValueError, "q_offsets is on meta", {"q_offsets": ints(0, 0).to(META)}),
        (TypeError, "q_offsets is a list", {"q_offsets": [0, 0]}),
        (ValueError, "logits_soft_cap", {"logits_soft_cap": -1.0}),
    ]:
        with pytest.raises(error, match=message):
            plan(wrapper, other, **options)
    case.expected().check(*run(wrapper, case))


def test_host_offsets_may_be_overwritten_after_plan(device):
    case = make_case("ragged", device, 4, **POSITIONS)
    given = given_offsets(case, CPU)
    wrapper = plan(make_wrapper("ragged", device, 4), case, **given)
    for tensor in given.values():
        tensor.zero_()
    case.expected().check(*run(wrapper, case))


def test_bad_arguments_are_named_and_nothing_is_written():
    cascade, (q, k, v) = Cascade(CPU, 4), inputs_of(make_case("single", CPU, 4, [5], [9]))
    out, single = torch.ones_like(cascade.prefix.q), partial(block_extend_attention_with_offset, q, k, v)
    batch = partial(batch_block_extend_cascade, *cascade.arguments, out=out)
    in_graph = partial(make_wrapper, "ragged", CPU, 4, True, ints(0, 1), ints(0, 1))
    narrow_prefix = *cascade.arguments[:5], (cascade.prefix.k, cascade.prefix.v[..., :64]), *cascade.arguments[6:]
    for error, message, call in [
        (ValueError, "dllm_block_size is 0", partial(single, 0)),
        (ValueError, "dllm_block_size is -4", partial(block_extend_cascade, q, k, v, dllm_block_size=-4)),
        (ValueError, "dllm_block_size is 0", partial(batch, dllm_block_size=0)),
        (ValueError, "dllm_block_size is 0", partial(make_wrapper, "paged", CPU, 0)),
        (ValueError, "dllm_block_size is 0", partial(make_wrapper, "ragged", CPU, 0)),
        (TypeError, "dllm_block_size is a float", partial(single, 4.0)),
        (ValueError, "q_offset is -1", partial(single, 4, -1)),
        (ValueError, "kv_offset is -1", partial(single, 4, 0, -1)),
        (ValueError, r"q_offsets\[2\] is -1", partial(batch, q_offsets=ints(0, 0, -1, 0))),
        (ValueError, r"kv_offsets\[2\] is -1", partial(batch, kv_offsets=ints(0, 0, -1, 0))),
        (ValueError, "v_prefix is None", partial(block_extend_cascade, q, k, v, k)),
        (ValueError, "k_prefix is None", partial(block_extend_cascade, q, k, v, None, v)),
        (ValueError, "k_prefix has dtype", partial(block_extend_cascade, q, k, v, k.float(), v)),
        (ValueError, "v_prefix has shape", partial(block_extend_cascade, q, k, v, k[:0], v)),
        (ValueError, "v_current has shape", partial(block_extend_cascade, q, k, v[:1])),
        (ValueError, "^v_prefix .* of v_current", partial(block_extend_cascade, q, k, v, k, v[..., :64])),
        (ValueError, "^paged_kv_cache's v .* of v_current", partial(batch_block_extend_cascade, *narrow_prefix)),
        (ValueError, "page_size is 8", partial(batch, 8)),
        (ValueError, "out has shape", partial(single, 4, out=out)),
        (ValueError, "q_offsets_buf has shape", partial(in_graph, ints(0, 0))),
        (ValueError, "kv_offsets_buf is on meta", partial(in_graph, None, ints(0).to(META))),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert (out == 1).all()


@pytest.mark.parametrize("attend", [batch_block_extend_cascade, sglang_style_cascade_attention])
@pytest.mark.parametrize(("place", "name"), list(enumerate(["cache", "indptr", "indices", "last_page_len"], 5)))
def test_half_a_paged_prefix_is_refused(attend, place, name):
    arguments = Cascade(CPU, 4).arguments
    arguments[place] = None
    with pytest.raises(ValueError, match=f"^paged_kv_{name} is None"):
        attend(*arguments)


@pytest.mark.parametrize("page", ["docs/diffusion.md", "packages/fi-dllm/README.md"])
def test_the_manuals_examples_run(page):
    assert run_examples(page)["out"].shape == (64, 32, 128)
