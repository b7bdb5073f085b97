import math

import pytest
import torch

import fi_core
from fi_core.ops import chain_speculative_sampling
from views import sixteen_bit, view_in_nans

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")  # NumPy's, at log(0)
VOCABULARY = 4400  # two programs and a part-full last group
SPREAD_OUT = torch.tensor([0, 255, 256, 300, 700, 703])  # a small alphabet, in three groups


def random_chain(batch=6, drafts=3, vocabulary=VOCABULARY):
    logits = 3 * torch.randn(batch, drafts + 1, vocabulary)
    draft = (logits[:, :-1] + torch.randn(batch, drafts, vocabulary)).softmax(2)
    return draft, (draft / torch.empty_like(draft).exponential_()).argmax(2).int(), logits.softmax(2)


def one_hot(tokens):
    return torch.nn.functional.one_hot(torch.tensor(tokens), VOCABULARY).float()


def verify(device, *tensors, **options):
    options = {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in options.items()}
    return [x.tolist() for x in chain_speculative_sampling(*(x.to(device) for x in tensors), **options)]


def surprise(tokens, probs):
    """The chance of a worse chi-squared statistic."""
    seen, expected = (tokens.cpu()[:, None] == SPREAD_OUT).sum(0), len(tokens) * probs.double()
    assert seen.sum() == len(tokens) and not seen[probs == 0].any()
    statistic = ((seen - expected) ** 2 / expected)[probs > 0].sum()
    return float(torch.special.gammaincc(((probs > 0).sum() - 1) / 2, statistic / 2))


def test_emitted_tokens_follow_the_target_at_every_position(device):
    draws = 12000
    draft = torch.tensor([[0.4, 0.1, 0.1, 0.1, 0.3, 0.0], [0.05, 0.3, 0.3, 0.05, 0.1, 0.2]])
    target = torch.tensor([[0.1, 0.2, 0.3, 0.15, 0.15, 0.1], [0.3, 0.0, 0.2, 0.2, 0.2, 0.1], [0.5, *[0.1] * 5]])
    ids = SPREAD_OUT[torch.multinomial(draft, draws, replacement=True).T].to(device)
    wide = [
        torch.zeros(len(x), 704).index_copy(1, SPREAD_OUT, x).to(device).expand(draws, -1, -1) for x in (draft, target)
    ]
    tokens, accepted, emitted = chain_speculative_sampling(wide[0], ids, wide[1], seed=1)
    for position, probs in enumerate(target):
        reached = tokens[emitted >= position, position]
        assert surprise(reached, probs) > 1e-3
        biased = probs * torch.tensor([1.25, 1, 1, 1, 1, 1])
        assert surprise(reached, biased / biased.sum()) < 1e-3
    rates = torch.minimum(draft, target[:2]).sum(1)
    for counts, mean in ((accepted, rates.sum()), (emitted, rates.cumprod(0).sum())):
        assert abs(counts.float().mean().item() - mean) < 4 / math.sqrt(draws)  # their deviations are under 1


@pytest.mark.parametrize(("drafts", "vocabulary"), [(3, VOCABULARY), (0, VOCABULARY), (2, 1), (40, 259)])
def test_the_kernels_draw_what_the_reference_does(kernel_device, drafts, vocabulary):
    inputs = random_chain(6, drafts, vocabulary)
    assert verify(kernel_device, *inputs, seed=5, offset=2**40) == verify("cpu", *inputs, seed=5, offset=2**40)


@pytest.mark.gpu
@pytest.mark.parametrize("vocabulary", [49155, 262144])
def test_real_vocabularies(vocabulary):
    inputs = random_chain(8, 2, vocabulary)
    assert verify("cuda", *inputs, seed=5) == verify("cpu", *inputs, seed=5)


def test_sixteen_bits_and_views(kernel_device):
    draft, ids, target = random_chain()
    draft, ids = draft.to(sixteen_bit(kernel_device)), ids.long().T.contiguous().T
    views = view_in_nans(draft.to(kernel_device), 1), ids, view_in_nans(target.to(kernel_device))
    assert verify(kernel_device, *views, seed=3) == verify("cpu", draft.float(), ids, target, seed=3)


def greedy_chain():
    ids = [[1, 2, 3], [1, 9, 3], [9, 9, 3], [1, 2, 4399]]
    return one_hot(ids), torch.tensor(ids, dtype=torch.int32), one_hot([[1, 2, 3, 4398]] * 4)


GREEDY_TOKENS = [[1, 2, 3, 4398], [1, 2, -1, -1], [1, -1, -1, -1], [1, 2, 3, -1]]


def test_a_greedy_chain_ends_at_its_first_mismatch(any_device):
    assert verify(any_device, *greedy_chain(), seed=0) == [GREEDY_TOKENS, [3, 2, 1, 2], [3, 1, 0, 2]]


def test_counts_are_added_in_place(any_device):
    accepted, emitted = torch.arange(4, device=any_device), torch.full((4, 2), 10, device=any_device).int()[:, 0]
    for _ in range(2):
        returned = chain_speculative_sampling(*(x.to(any_device) for x in greedy_chain()), accepted, emitted, seed=0)
    assert returned[1] is accepted and returned[2] is emitted
    assert (accepted.tolist(), emitted.tolist()) == ([6, 5, 4, 7], [16, 12, 10, 14])


def test_a_draft_that_equals_the_target_is_always_kept(any_device):
    _, ids, target = random_chain()
    tokens, accepted, emitted = verify(any_device, target[:, :-1], ids, target, seed=0)
    assert [row[:-1] for row in tokens] == ids.tolist() and accepted == emitted == [3] * 6


def test_rows_without_probability(any_device):
    draft, ids, target = (x[:1].repeat_interleave(6, 0) for x in greedy_chain())
    target[0, 1] = math.nan  # nothing to draw: token 0
    draft[1, 1] = math.nan  # rejected, and drawn from the target
    target[2, 3] = 0
    target[3, :, 7], draft[3, :, 8] = math.nan, math.nan  # elsewhere in a row, NaN counts as 0
    ids[4, 0] = 9  # rejected, though the target exceeds the draft nowhere
    tokens, _, emitted = verify(any_device, draft, ids, target, seed=0)
    sound = GREEDY_TOKENS[0]
    assert tokens == [[1, 0, -1, -1], [1, 2, -1, -1], [1, 2, 3, 0], sound, [1, -1, -1, -1], sound]
    assert emitted == [1, 1, 3, 3, 0, 3]


@pytest.mark.parametrize("bad", [-1, VOCABULARY, 2**32 + 2])
def test_a_bad_draft_is_reported_and_replaced(kernel_device, bad):
    draft, ids, target = greedy_chain()
    ids = ids.long().index_put((torch.tensor(0), torch.tensor(1)), torch.tensor(bad))
    assert verify(kernel_device, draft, ids, target, seed=0)[0] == [[1, 2, -1, -1], *GREEDY_TOKENS[1:]]
    with pytest.raises(ValueError, match="verify_chain: draft_token_ids"):
        fi_core.check_errors(wait=True)


def test_a_request_follows_its_own_seed(any_device):
    inputs, seeds, order = random_chain(), torch.arange(6) + 2**40, torch.tensor([3, 0, 5, 1, 2, 4])
    tokens = verify(any_device, *inputs, seed=seeds, offset=7)[0]
    moved = verify(any_device, *(x[order] for x in inputs), seed=seeds[order], offset=7)[0]
    assert moved == [tokens[i] for i in order]
    assert verify(any_device, *inputs, seed=seeds, offset=8)[0] != tokens


def test_a_generator_repeats_and_advances(device):
    inputs, generator = random_chain(), torch.Generator(device)
    first, second = (verify(device, *inputs, generator=x) for x in (generator.manual_seed(1), generator))
    assert verify(device, *inputs, generator=generator.manual_seed(1)) == first != second


@pytest.mark.gpu
def test_each_replay_draws_afresh():
    inputs, graph = [x.cuda() for x in random_chain()], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tokens, _, _ = chain_speculative_sampling(*inputs)
    graph.replay()
    first = tokens.tolist()
    graph.replay()
    assert tokens.tolist() != first


def test_no_requests(any_device):
    outputs = chain_speculative_sampling(*(x[:0].to(any_device) for x in greedy_chain()))
    assert [(x.shape, x.dtype) for x in outputs] == [(shape, torch.int32) for shape in [(0, 4), (0,), (0,)]]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("draft_probs", torch.ones(4, VOCABULARY), "needs 3 dimensions"),
        ("draft_probs", torch.ones(4, 3, 0), "at least one column"),
        ("draft_token_ids", torch.ones(4, 3), "has dtype"),
        ("draft_token_ids", torch.full((4, 3), -1), "holds -1"),
        ("target_probs", torch.ones(4, 3, VOCABULARY), r"needs \(4, 4, 4400\)"),
        ("maybe_output_emitted_draft_token_num", torch.zeros(3, dtype=torch.int32), "has shape"),
        ("seed", torch.arange(3), "has 3 values"),
    ],
)
def test_mistakes_are_named(name, value, message):
    arguments = dict(zip(("draft_probs", "draft_token_ids", "target_probs"), greedy_chain(), strict=True))
    with pytest.raises(ValueError, match=f"{name} .*{message}"):
        chain_speculative_sampling(**arguments | {name: value})
