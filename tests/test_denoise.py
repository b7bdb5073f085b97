import math

import pytest
import torch
from torch.distributions import Categorical

import fi_core
from fi_core.testing import assert_matches
from fi_dllm import Proposal, Rule, accept, denoise_step, propose
from test_docs import run_examples
from views import assert_margin_untouched, sixteen_bit, view_in_nans

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # the interpreter, on -inf and NaN
INF, NAN = math.inf, math.nan
RULES = [
    Rule.threshold(0.5),
    Rule.threshold(1.0),
    Rule.threshold(0.75, at_least=3),
    Rule.count(2),
    Rule.count(1000),
    Rule.entropy_budget(0.0),
    Rule.entropy_budget(2.5, at_least=2),
    Rule.entropy_budget(INF),
]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def assert_proposes(proposal, logits, tokens=None, mask_id=-1, temperature=0.0):
    """Against torch's own softmax. A sampled candidate need only be possible, and have the right confidence."""
    candidates, confidence, entropy = (x.cpu() for x in proposal)
    is_masked = torch.ones_like(candidates, dtype=torch.bool) if tokens is None else tokens.cpu() == mask_id
    x = logits.cpu().double().masked_fill(~is_masked[..., None], 0)
    x = x.masked_fill(torch.arange(x.shape[-1]) == mask_id, -INF)
    heat = torch.as_tensor(temperature).cpu().double().view(-1, 1, 1)
    exact = Categorical(logits=(x - x.amax(-1, keepdim=True)) / heat.where(heat > 0, 1))
    expected = candidates.long().where(heat[..., 0] > 0, x.argmax(-1))
    probability = exact.log_prob(expected.where(is_masked, 0)).exp().where(is_masked, 1)
    assert_same(candidates.long(), expected if tokens is None else expected.where(is_masked, tokens.cpu()))
    assert (probability > 0).all()
    assert_matches(confidence, probability)
    assert_matches(entropy, exact.entropy().where(is_masked, 0))


def accepted_in_python(tokens, proposal, mask_id, rule):
    blocks = tokens.tolist()
    for block, candidates, confidence, entropy in zip(blocks, *(x.tolist() for x in proposal), strict=True):
        costs = [-x for x in confidence] if rule.budget is None else entropy
        masked = [i for i, token in enumerate(block) if token == mask_id]
        failed = [i for i in masked if math.isnan(costs[i]) or candidates[i] == mask_id]
        spent = 0
        for rank, i in enumerate(sorted(set(masked) - set(failed), key=lambda i: (costs[i], i)) + failed):
            spent += entropy[i]
            passes = rule.above is not None and confidence[i] > rule.above
            passes |= rule.budget is not None and spent <= rule.budget
            if rank < rule.at_least or (passes and i not in failed):
                block[i] = int(mask_id == 0) if candidates[i] == mask_id else candidates[i]
    return torch.tensor(blocks, dtype=tokens.dtype), torch.tensor([mask_id not in block for block in blocks])


def some_masked(requests, block, mask_id, device, dtype=torch.int32):
    """The first position is always masked, and the last of several requests has no other mask."""
    tokens = torch.randint(2, 9, (requests, block)).masked_fill(torch.rand(requests, block) < 0.7, mask_id)
    tokens[1:][-1:] = 3
    tokens[:, 0] = mask_id
    return tokens.to(device, dtype)


@pytest.mark.parametrize("temperature", [0.0, 0.7])
@pytest.mark.parametrize(
    ("block", "vocabulary", "mask_id"),
    [(3, 1, 1), (2, 2, 0), (5, 100, -1), (2, 8200, 8192), (2, 49_155, 20_000), (1, 262_144, 262_143)],
)
def test_proposals_match_torch(block, vocabulary, mask_id, temperature, any_device):
    tokens = some_masked(1 if vocabulary > 10_000 else 2, block, mask_id, any_device, torch.int64)
    logits = 3 * torch.randn(*tokens.shape, vocabulary, device=any_device).to(sixteen_bit(any_device))
    logits[..., max(mask_id, 0) : mask_id + 1] = NAN  # neither these nor the unmasked positions may be used
    logits[tokens != mask_id] = NAN
    proposal = propose(view_in_nans(logits), tokens, mask_id, temperature=temperature)
    assert proposal.candidates.dtype == torch.int64
    assert_proposes(proposal, logits, tokens, mask_id, temperature)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("layout", ["misaligned", "transposed", "expanded"])
def test_views(layout, dtype, any_device):
    logits = 3 * torch.randn(2, 2, 4104, device=any_device).to(dtype)
    logits = {
        "misaligned": view_in_nans(logits, 1),
        "transposed": logits.permute(2, 1, 0).contiguous().permute(2, 1, 0),
        "expanded": logits[:1].expand_as(logits),
    }[layout]
    before = some_masked(2, 2, 7, any_device)
    wide, flags = before.repeat_interleave(2, 1), torch.zeros(2, 2, dtype=torch.bool, device=any_device)
    floats = [view_in_nans(torch.zeros(2, 2, device=any_device), 1) for _ in range(2)]
    out = Proposal(torch.zeros_like(before).T, *floats)
    denoise_step(logits, wide[:, ::2], 7, Rule.count(2), out=out, done=flags[:, 0])
    assert_proposes(out, logits, before, 7)
    assert_same((wide[:, ::2], wide[:, 1::2]), (out.candidates, before))
    assert flags.tolist() == [[True, False]] * 2
    for view in floats:
        assert_margin_untouched(view)


@pytest.mark.parametrize("top", [5.0, -3.0, 0.0])
def test_the_lowest_token_wins_a_tie(top, any_device):
    ties = [(9, 10), (7, 8), (1023, 1024), (1030, 2048), (2047, 2048), (4000, 6144), (8191, 8192), (8195, 8199)]
    logits = torch.full((1, len(ties), 8200), top - 1, dtype=sixteen_bit(any_device))
    for position, (low, high) in enumerate(ties):
        logits[0, position, low], logits[0, position, high] = top or -0.0, top
    assert propose(logits.to(any_device)).candidates.tolist() == [[low for low, _ in ties]]


@pytest.mark.parametrize("temperature", [0.0, 1e-30, 50.0])
def test_extreme_logits(temperature, any_device):
    logits = torch.randn(1, 6, 8200)
    logits[0, 0, :8195] = -INF  # a whole piece
    logits[0, 1, ::2] = -INF
    logits[0, 2] = torch.finfo(torch.float32).min
    logits[0, 3, 5:7] = torch.tensor([-3e38, 3e38])
    logits[0, 4] -= 1e4
    logits[0, 5] = 0
    logits[0, 5, 1000] = 4e-45 * (temperature == 0)
    assert_proposes(propose(logits.to(any_device), temperature=temperature), logits, temperature=temperature)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("mask_id", [0, 50])
def test_a_row_without_a_softmax_fails_alone_and_comes_last(mask_id, temperature, any_device):
    logits = torch.randn(1, 6, 64, device=any_device)
    logits[0, 0], logits[0, 1, 9], logits[0, 2, 9], logits[0, 3:5] = NAN, NAN, INF, -INF
    logits[0, 4, mask_id] = 0
    tokens = torch.full((1, 6), mask_id, device=any_device)
    proposal = propose(logits, tokens, mask_id, temperature=temperature)
    assert proposal.confidence[0, :5].isnan().all() and proposal.entropy[0, :5].isnan().all()
    assert_proposes([x[:, 5:] for x in proposal], logits[:, 5:], None, mask_id, temperature)

    for left in ([0, 1, 2, 3, 4], [1, 2, 3, 4], [2, 3, 4], [3, 4], [4], []):
        done = denoise_step(logits, tokens, mask_id, Rule.threshold(0.0), temperature=temperature)
        assert (tokens[0] == mask_id).nonzero()[:, 0].tolist() == left and done.item() == (not left)
    assert tokens[0, :5].tolist() == proposal.candidates[0, :5].tolist() == [int(mask_id == 0)] * 5


@pytest.mark.parametrize("rule", RULES, ids=str)
@pytest.mark.parametrize("block", [1, 4, 27, 150])
def test_acceptance_matches_a_python_loop(block, rule, any_device):
    """Scores are eighths, so they tie, meet the threshold exactly, and sum exactly."""
    tokens = some_masked(4, block, 0, any_device)
    tokens[0] = 5
    scores = (torch.randint(9, (2, 4, block)) / 8).masked_fill(torch.rand(4, block) < 0.1, NAN)
    proposal = Proposal(torch.randint(12, (4, block), device=any_device), *scores.to(any_device))
    expected = accepted_in_python(tokens, proposal, 0, rule)
    assert_same((tokens, accept(tokens, proposal, 0, rule)), expected)


@pytest.mark.parametrize(
    ("block", "temperature", "rule"),
    [(4, 0.0, RULES[0]), (7, 0.0, RULES[6]), (32, 0.0, RULES[2]), (70, 0.0, RULES[3]), (5, 1.5, RULES[6])],
)
def test_a_step_is_a_proposal_and_its_acceptance(block, temperature, rule, any_device):
    logits = 4 * torch.randn(2, block, 40, device=any_device)
    logits[:, 1::2] = logits[:, :1]  # ties
    tokens = some_masked(2, block, 39, any_device)
    proposal = propose(logits, tokens, 39, temperature=temperature, seed=3)
    expected = accepted_in_python(tokens, proposal, 39, rule)
    assert_same((tokens, denoise_step(logits, tokens, 39, rule, temperature=temperature, seed=3)), expected)


def chi_squared_p_value(counts, probabilities):
    expected = probabilities.double() * counts.sum()
    statistic = ((counts - expected) ** 2 / expected).sum()
    return torch.special.gammaincc(torch.tensor((len(counts) - 1) / 2).double(), statistic / 2).item()


def test_draws_follow_the_softmax_and_a_bias_would_show(device):
    vocabulary, support = (20_000, [0, 31, 32, 5000, 8191, 8192, 12_345, 19_999])
    if device.type == "cpu":
        vocabulary, support = 16, [0, 1, 2, 5, 8, 9, 12, 15]
    values = torch.tensor([0.5, 1.0, -1.0, 0.0, 1.5, 0.25, -0.5, 1.0])
    logits = torch.full((vocabulary,), -INF).index_put_((torch.tensor(support),), values).to(device)
    drawn = propose(logits.expand(2000, 32, -1), temperature=0.8, seed=1).candidates
    counts = drawn.flatten().bincount(minlength=vocabulary)[support].cpu()
    assert counts.sum() == drawn.numel()
    assert chi_squared_p_value(counts, (values / 0.8).softmax(0)) > 1e-3
    assert chi_squared_p_value(counts, (values / 0.85).softmax(0)) < 1e-6


def test_the_kernels_draw_the_tokens_that_the_cpu_draws(kernel_device):
    logits, temperature = 3 * torch.randn(3, 4, 16_400).half(), torch.tensor([0.0, 0.7, 1.3])
    seeds = dict(seed=torch.tensor([5, -6, 2**40]), offset=2**33 + 1)
    with fi_core.gpu.redirect(lambda _: None):
        expected = propose(logits, temperature=temperature, **seeds)
    seeds["seed"] = seeds["seed"].to(kernel_device)
    proposal = propose(logits.to(kernel_device), temperature=temperature.to(kernel_device), **seeds)
    assert_same(proposal.candidates, expected.candidates)
    assert_proposes(proposal, logits, temperature=temperature)


def test_a_request_follows_its_own_seed_wherever_it_sits(any_device):
    logits = torch.randn(1, 3, 1000, device=any_device).expand(3, -1, -1)

    def draw(*seeds, **options):
        seed = torch.tensor(seeds, device=any_device)
        return propose(logits[: options.pop("requests", len(seeds))], temperature=1.0, seed=seed, **options)

    first = draw(1, 2, 3)
    assert_same([x[[2, 0]] for x in first], list(draw(3, 1)))
    assert_same([x[1:2] for x in first], list(draw(2)))
    assert not torch.equal(draw(1, offset=1).candidates, first.candidates[:1])
    assert len(draw(1, requests=3).candidates.unique(dim=0)) == 3


def test_the_generator_advances_only_when_sampling(device):
    logits, generator = torch.zeros(2, 4, 1000, device=device), torch.Generator(device).manual_seed(1)
    first, second = (propose(logits, temperature=1.0, generator=generator).candidates for _ in range(2))
    propose(logits, generator=generator.manual_seed(1))
    assert_same(propose(logits, temperature=1.0, generator=generator).candidates, first)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("shape", [(0, 4), (2, 0)])
def test_empty_inputs(shape, temperature, any_device):
    logits, tokens = torch.zeros(*shape, 16, device=any_device), torch.zeros(shape, device=any_device).int()
    proposal = propose(logits, temperature=temperature)
    assert [x.shape for x in proposal] == [shape] * 3
    assert accept(tokens, proposal, 0, RULES[0]).tolist() == [True] * shape[0]
    assert denoise_step(logits, tokens, 0, RULES[0], temperature=temperature).tolist() == [True] * shape[0]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_offsets_past_32_bits(temperature, kernel_device):
    storage = torch.empty(2**31 + 4096, dtype=torch.float16, device=kernel_device)  # mostly never touched
    logits = storage.as_strided((3, 2, 1000), (2**30, 2048, 1)).copy_(torch.randn(3, 2, 1000))
    assert_proposes(propose(logits, temperature=temperature), logits, temperature=temperature)


@pytest.mark.gpu
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_graph_denoises_a_block_with_fresh_draws(temperature):
    logits, mask_id = torch.randn(3, 32, 157_184, device="cuda").bfloat16(), 156_895
    tokens, graph, results = torch.empty(3, 32, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        done = denoise_step(logits, tokens, mask_id, Rule.count(8), temperature=temperature)
    for _ in range(2):
        tokens.fill_(mask_id)[0, 8:] = 1
        for step in range(4):
            graph.replay()
            assert done.tolist() == [True, step == 3, step == 3]
        results.append(tokens[1:].long())
    assert torch.equal(*results) == (temperature == 0)
    assert torch.equal(results[0], logits[1:].argmax(-1)) == (temperature == 0)


LOGITS, TOKENS = torch.zeros(2, 4, 8), torch.zeros(2, 4, dtype=torch.int32)


@pytest.mark.parametrize(
    ("changes", "error", "complaint"),
    [
        (dict(logits=LOGITS[0]), ValueError, "logits has shape"),
        (dict(logits=LOGITS.double()), ValueError, "logits has dtype"),
        (dict(logits=LOGITS[..., :0]), ValueError, "needs a token that is not the mask"),
        (dict(logits=LOGITS[..., :1]), ValueError, "needs a token that is not the mask"),
        (dict(tokens=TOKENS[:, :3]), ValueError, "tokens has shape"),
        (dict(tokens=None), TypeError, "tokens is a NoneType"),
        (dict(mask_id=None), TypeError, "mask_id is a NoneType"),
        (dict(mask_id=2**31), ValueError, "mask_id is 2147483648"),
        (dict(rule=0.9), TypeError, "rule is a float"),
        (dict(temperature=-1.0), ValueError, "temperature is -1"),
        (dict(temperature=NAN), ValueError, "temperature is nan"),
        (dict(temperature=torch.ones(3)), ValueError, "temperature has 3 values"),
        (dict(temperature=1.0, seed=0.5), TypeError, "seed is a float"),
        (dict(done=torch.zeros(2)), ValueError, "done has dtype"),
        (dict(out=(TOKENS,) * 3), TypeError, "out is a tuple"),
        (dict(out=Proposal(TOKENS, TOKENS, TOKENS)), ValueError, "out.confidence has dtype"),
    ],
)
def test_mistakes_are_refused(changes, error, complaint):
    with pytest.raises(error, match=complaint):
        denoise_step(**dict(logits=LOGITS, tokens=TOKENS, mask_id=0, rule=RULES[0]) | changes)
    assert not TOKENS.any()


@pytest.mark.parametrize(
    ("make", "value", "error"),
    [
        (Rule.count, 0, ValueError),
        (Rule.count, 1.5, TypeError),
        (Rule.threshold, 1.5, ValueError),
        (Rule.threshold, "0.9", TypeError),
        (Rule.threshold, None, TypeError),
        (Rule.entropy_budget, None, TypeError),
        (Rule.entropy_budget, NAN, ValueError),
    ],
)
def test_bad_rules_are_refused(make, value, error):
    with pytest.raises(error, match="but must be"):
        make(value)


def test_the_manuals_examples_finish_their_blocks():
    names = run_examples("docs/denoise.md")
    assert names["done"].all() and (names["tokens"] != names["mask_id"]).all()
