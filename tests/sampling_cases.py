"""The sort-based oracle and the awkward rows that the tests of samplers and filters share."""

import math

import pytest
import torch

import fi_core
from views import view_in_nans

INF, NAN = math.inf, math.nan
SMALL, MEDIUM, SERVING = 64, 2600, 151_936  # MEDIUM has 11 groups of 256 tokens, and the last is part full

# The interpreter's NumPy warns of the infinities and NaN that the kernels select away.
ignore_numpy_warnings = pytest.mark.filterwarnings("ignore:(invalid value|overflow|divide by zero) encountered")


def with_column_gaps(values):
    """A view that only the general kernels take, so a Hopper card runs those too."""
    return values.new_full((len(values), 2 * values.shape[1]), NAN)[:, 1::2].copy_(values)


each_layout = pytest.mark.parametrize("lay_out", [view_in_nans, pytest.param(with_column_gaps, marks=pytest.mark.gpu)])
each_width = pytest.mark.parametrize("width", [MEDIUM, pytest.param(SERVING, marks=pytest.mark.gpu)])


def sorted_filter(row, top_k=0, top_p=1.0, min_p=0.0, temperature=1.0, joint=False):
    """The probability of each token of a row of logits after the filters, by the definition and a stable sort."""
    values, tokens = row.double().cpu().nan_to_num(-INF, INF, -INF).sort(descending=True, stable=True)
    if not temperature > 0:
        top_k, temperature = 1, 1
    k = top_k if top_k > 0 else len(row)
    probs = (values / temperature).softmax(0)[:k] if joint else (values[:k] / temperature).softmax(0)
    first_of_ties = torch.searchsorted(-values[:k], -values[:k])
    likelier = (probs.cumsum(0) - probs)[first_of_ties]
    probs = probs * ((likelier < top_p) | (first_of_ties == 0) | (top_p >= 1)) * (probs >= min(min_p, 1) * probs[0])
    return torch.zeros_like(values).index_put_((tokens[:k],), probs / probs.sum())


def awkward_rows(width):
    """Rows of logits, each with a `top_k` and a `top_p`."""
    noise, ramp = torch.randn(width), torch.linspace(-4, 4, width)
    masked = torch.where(torch.rand(width) < 12 / width, noise, -INF)
    return [
        (3 * noise, 50, 0.9),
        (3 * noise, 1, 1.0),
        (3 * noise, 5, 0.0),
        (noise / 100, width // 2, 0.6),
        (noise, -(-width // 256), 0.9),  # as many as there are groups
        (noise, -1, 0.1),
        (noise, width + 1, 1.0),
        (noise - 1e4, 7, 0.9),
        (noise * 1e-40, 3, 1.0),
        (noise * 1e37, 9, 0.9),
        (noise.round(), 300, 0.9),
        (noise.bfloat16().float(), width - 1, 0.7),
        (noise.sign() * 0, 3, 0.5),  # zeros of both signs tie
        (noise.sign() * 0, 2100, 1.0),
        (ramp, 1200, 0.99),
        (-ramp, 4, 0.5),
        (masked, 50, 1.0),
        (masked.nan_to_num(neginf=NAN), 3, 0.9),
    ]


def padded(rows, device, fill=-INF):
    return torch.tensor([[*row, *[fill] * (SMALL - len(row))] for row in rows], dtype=torch.float32, device=device)


def packed(allowed):
    """A bool for each token, as the int32 words of a mask."""
    bits = torch.nn.functional.pad(allowed, (0, -allowed.shape[1] % 32), value=True).unflatten(1, (-1, 32))
    return (bits.long() << torch.arange(32, device=allowed.device)).sum(2).int()


def fits(tokens, probs):
    """Pearson's chi-squared test at a level of 1 in 1000."""
    counts = tokens.cpu().bincount(minlength=len(probs))
    expected = counts.sum() * probs[probs > 0]
    statistic = ((counts[probs > 0] - expected).square() / expected).sum()
    p_value = torch.special.gammaincc(torch.tensor((len(expected) - 1) / 2).double(), statistic / 2)
    return not counts[probs == 0].any() and p_value > 1e-3


def on_cpu_backend(function, *arguments, **options):
    def move(value):
        return value.cpu() if isinstance(value, torch.Tensor) else value

    with fi_core.gpu.redirect(lambda _: None):
        return function(*map(move, arguments), **{name: move(value) for name, value in options.items()})
