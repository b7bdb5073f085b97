"""`route`, against the routers of transformers and against the rules written out in plain Python."""

import math
from types import SimpleNamespace

import pytest
import torch

import fi_core
from fi_core.testing import assert_matches
from fi_moe import RoutingMethodType, route
from runtime_support import needs_compilers
from views import sixteen_bit, view_in_nans

FP32 = torch.float32
BIASED = ("deepseek_v3", "minimax2")
NAMES = dict(
    Default="softmax", Renormalize="renormalize", DeepSeekV3="deepseek_v3", Llama4="llama4",
    RenormalizeNaive="renormalize_naive", TopK="top_k", SigmoidRenorm="sigmoid_renormalize", MiniMax2="minimax2",
    Sigmoid="sigmoid", TopKSigmoid="top_k_sigmoid",
)  # fmt: skip


def ranked(scores, candidates):
    return sorted(candidates, key=lambda i: (-math.inf if math.isnan(scores[i]) else -scores[i], i))


def choose(scores, top_k, groups, kept_groups):
    size = len(scores) // groups
    runs = [range(size * group, size * (group + 1)) for group in range(groups)]
    totals = [sum(scores[i] for i in ranked(scores, run)[:2]) for run in runs]
    return ranked(scores, [i for group in ranked(totals, range(groups))[:kept_groups] for i in runs[group]])[:top_k]


def oracle(logits, top_k, method, bias=None, groups=1, kept_groups=1, scale=1.0, normalize=True):
    z = logits.double().cpu()
    scores = z.sigmoid() + (0 if bias is None else bias.double().cpu()) if method in BIASED else z
    ids = torch.tensor([choose(row, top_k, groups, kept_groups) for row in scores.float().tolist()])
    if method in ("softmax", "top_k"):
        return ids, (z.softmax(1) if method == "softmax" else z).gather(1, ids)
    if method.startswith("renormalize"):
        return ids, z.gather(1, ids).softmax(1)
    weights = z.gather(1, ids).sigmoid()
    is_shared = method in BIASED or (method == "sigmoid_renormalize" and normalize)
    return ids, scale * weights / (weights.sum(1, keepdim=True) + 1e-20) if is_shared else weights


def check(logits, top_k, method, **options):
    ids, weights = route(logits, top_k, method, **options)
    exact_ids, exact_weights = oracle(logits, top_k, method, **options)
    assert (ids.dtype, weights.dtype) == (torch.int32, FP32)
    assert ids.tolist() == exact_ids.tolist()
    assert_matches(weights, exact_weights)


def random_logits(tokens, experts, device, dtype=FP32):
    return view_in_nans((2 * torch.randn(tokens, experts)).to(device, dtype), margin=1)


def random_bias(experts, device):
    return torch.randn(experts).div(8).to(device, sixteen_bit(device))


@pytest.mark.parametrize("name", NAMES)
def test_each_method(name, any_device):
    method, logits = NAMES[name], random_logits(9, 72, any_device)
    top_k, options = 1 if method == "llama4" else 6, {}
    if method in BIASED:
        options = dict(bias=random_bias(72, any_device), scale=2.5)
    check(logits, top_k, method, **options)
    by_number, by_name = (route(logits, top_k, x, **options) for x in (RoutingMethodType[name], method))
    assert all(map(torch.equal, by_number, by_name))


def test_sigmoids_that_are_not_normalised(any_device):
    check(random_logits(9, 72, any_device), 6, "sigmoid_renormalize", normalize=False)


@pytest.mark.parametrize("is_short", [False, True], ids=["fp32", "16-bit"])
@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (5, 5), (128, 8), (70, 70), (1024, 22)])
def test_sizes(experts, top_k, is_short, any_device):
    check(random_logits(5, experts, any_device, sixteen_bit(any_device) if is_short else FP32), top_k, "renormalize")


@pytest.mark.parametrize(
    ("experts", "groups", "kept_groups", "top_k"),
    [(256, 8, 4, 8), (160, 8, 3, 60), (66, 3, 1, 5), (16, 8, 2, 4), (144, 36, 5, 7), (1024, 4, 2, 8), (72, 4, 4, 6)],
)
def test_groups(experts, groups, kept_groups, top_k, any_device):
    bias = random_bias(experts, any_device) - 2  # every score is negative, so an excluded expert must not count as 0
    options = dict(bias=bias, groups=groups, kept_groups=kept_groups, scale=2.5)
    check(random_logits(6, experts, any_device), top_k, "deepseek_v3", **options)


def routers(device):
    """For 128 experts, so that they share their kernels with the tests above where they can."""
    grouped = dict(method="deepseek_v3", groups=8, kept_groups=2)
    return [(sixteen_bit(device), dict(method="renormalize")), (FP32, dict(method="renormalize")), (FP32, grouped)]


def test_ties_go_to_the_lower_id(any_device):
    logits = torch.randint(-1, 2, (8, 128)).float()
    logits[0], logits[1], logits[2] = 0.25, logits[1] * 0, -logits[2].abs()  # the last two hold both signs of zero
    logits[3] = -4
    logits[3, [16, 32, 33, 48, 49]] = torch.tensor([1.0, 0, 0, 0, 0])  # two equal scores beat one that is higher
    for dtype, options in routers(any_device):
        check(logits.to(any_device, dtype), 8, **options)


@pytest.mark.filterwarnings("ignore:.* encountered in")
def test_any_logits_give_valid_and_distinct_ids(any_device):
    odd = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, 6e4, -6e4])
    logits = torch.cat([odd[:, None].expand(6, 128), odd[torch.randint(6, (2, 128))], torch.randn(4, 128)])
    logits[8, 77], logits[9, 3:] = torch.nan, -torch.inf
    for dtype, options in routers(any_device):
        check(logits.to(any_device, dtype), 8, **options)


def test_a_nan_logit_shows_in_its_token_only(device):
    logits = torch.randn(3, 128, device=device)
    clean = route(logits, 8)
    logits[1, 100] = torch.nan
    ids, weights = route(logits, 8)
    assert ids[1, 0] == 100 and weights[1].isnan().all()
    assert torch.equal(ids[::2], clean.ids[::2]) and torch.equal(weights[::2], clean.weights[::2])


def test_columns_may_be_apart(any_device):
    check(torch.randn(128, 5, device=any_device).T, 8, "renormalize")


def test_no_tokens(any_device):
    for dtype, options in routers(any_device):
        assert [x.shape for x in route(torch.empty(0, 128, dtype=dtype, device=any_device), 8, **options)] == [
            (0, 8)
        ] * 2


def test_many_tokens_and_batch_invariance(device):
    logits = torch.randn(8195, 128)
    for dtype, options in routers(device):
        whole = route(logits.to(device, dtype), 8, **options)
        part = route(logits[-50:].to(device, dtype), 8, **options)
        assert torch.equal(whole.ids[-50:], part.ids) and torch.equal(whole.weights[-50:], part.weights)
        assert whole.ids[::100].tolist() == oracle(logits[::100].to(dtype), 8, **options)[0].tolist()


def their_router(family, name, logits, top_k, bias=None, **config):
    """Every expert's weight, from a router whose matrix hands `logits` through."""
    module = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    experts = logits.shape[1]
    sizes = dict.fromkeys(("hidden_size", "num_experts", "num_local_experts", "n_routed_experts"), experts)
    router = getattr(module, name)(SimpleNamespace(num_experts_per_tok=top_k, **sizes, **config))
    state = dict(weight=torch.eye(experts), bias=torch.zeros(experts), e_score_correction_bias=bias)
    router.load_state_dict({key: state[key] for key in router.state_dict()})
    with torch.no_grad():
        results = router(logits, bias) if family == "minimax_m2" else router(logits)
    if family == "llama4":
        return results[0]
    _, weights, ids = results
    return torch.zeros_like(logits).scatter(1, ids, weights)


DEEPSEEK = dict(n_group=4, topk_group=2, routed_scaling_factor=2.5, norm_topk_prob=True)


@pytest.mark.parametrize(
    ("family", "name", "config", "method", "options"),
    [
        ("qwen3_moe", "Qwen3MoeTopKRouter", dict(norm_topk_prob=False), "softmax", {}),
        ("qwen3_moe", "Qwen3MoeTopKRouter", dict(norm_topk_prob=True), "renormalize_naive", {}),
        ("gpt_oss", "GptOssTopKRouter", {}, "renormalize", {}),
        ("llama4", "Llama4Router", {}, "llama4", {}),
        ("minimax_m2", "MiniMaxM2TopKRouter", {}, "minimax2", {}),
        ("deepseek_v3", "DeepseekV3TopkRouter", DEEPSEEK, "deepseek_v3", dict(groups=4, kept_groups=2, scale=2.5)),
    ],
)
def test_against_transformers(family, name, config, method, options, any_device):
    logits, top_k = 2 * torch.randn(12, 72), 1 if method == "llama4" else 6
    bias = random_bias(72, any_device) if method in BIASED else None
    ids, weights = route(logits.to(any_device), top_k, method, bias=bias, **options)
    theirs = their_router(family, name, logits, top_k, None if bias is None else bias.float().cpu(), **config)
    assert_matches(torch.zeros_like(logits).scatter(1, ids.long().cpu(), weights.cpu()), theirs)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (dict(logits=torch.ones(16)), ValueError, "logits has shape"),
        (dict(logits=torch.ones(2, 16).long()), ValueError, "logits has dtype"),
        (dict(top_k=0), ValueError, "top_k is 0"),
        (dict(top_k=17), ValueError, "top_k is 17, but must be from 1 to 16"),
        (dict(top_k=2.0), TypeError, "top_k is a float"),
        (dict(method="llama4"), ValueError, "top_k is 2, but must be from 1 to 1"),
        (dict(method="best"), ValueError, "method is 'best'"),
        (dict(method=RoutingMethodType.Unspecified), ValueError, "method is .*Unspecified"),
        (dict(bias=torch.ones(16)), ValueError, "bias was given, but the method renormalize has no use"),
        (dict(scale=2.0), ValueError, "scale was given"),
        (dict(normalize=False), ValueError, "normalize was given"),
        (dict(method="minimax2", groups=4, kept_groups=2), ValueError, "groups was given"),
        (dict(method="minimax2", bias=torch.ones(15)), ValueError, r"bias has shape \(15,\), but needs \(16,\)"),
        (dict(method="minimax2", scale="2"), TypeError, "scale is a str"),
        (dict(method="deepseek_v3", kept_groups=2), ValueError, "kept_groups was given.*without groups"),
        (dict(method="deepseek_v3", groups=3, kept_groups=1), ValueError, "groups is 3"),
        (dict(method="deepseek_v3", groups=16, kept_groups=8), ValueError, "groups is 16"),
        (dict(method="deepseek_v3", groups=4), TypeError, "kept_groups is a NoneType"),
        (dict(method="deepseek_v3", groups=4, kept_groups=5), ValueError, "kept_groups is 5"),
        (dict(method="deepseek_v3", groups=4, kept_groups=1, top_k=5), ValueError, "top_k is 5.* to 4"),
    ],
)
def test_mistakes_are_refused(changes, error, message):
    with pytest.raises(error, match=message):
        route(**dict(logits=torch.ones(2, 16), top_k=2) | changes)


@needs_compilers
def test_a_token_stays_within_its_warp():
    logits = torch.empty(5, 256, device="meta")
    with fi_core.dry_run("h100") as specs:
        route(logits.bfloat16(), 8)
        route(logits, 8, "deepseek_v3", bias=logits[0].bfloat16(), groups=8, kept_groups=4)
    assert [(entry.shared_bytes, entry.spilled_bytes) for entry in fi_core.build(specs)] == [(0, 0)] * 2
