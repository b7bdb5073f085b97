"""What the rows of samplers and filters share: their inputs, and the test of which tokens the filters allow."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fi_bench.row import Call, Check, Row, dtype_label, ours_and_flashinfer

ROUNDING = 1e-4  # a kernel sums a whole row in fp32, so a token this near a boundary may fall on either side
FLAT, USUAL, PEAKED = 0.1, 3.0, 10.0  # standard deviations of the logits


@dataclass(frozen=True)
class Scores:
    """A batch of normal logits."""

    batch: int
    vocab: int = 151936
    dtype: torch.dtype = torch.float32
    spread: float = USUAL

    @property
    def label(self) -> str:
        dtype = "" if self.dtype is torch.float32 else f" {dtype_label(self.dtype)}"
        return f"b{self.batch}{dtype}" + {FLAT: " flat", USUAL: "", PEAKED: " peaked"}[self.spread]

    @property
    def count(self) -> int:
        return self.batch * self.vocab

    def make(self, device: torch.device, as_probs: bool = False) -> tuple[Tensor]:
        logits = self.spread * torch.randn(self.batch, self.vocab, device=device)
        return ((logits.softmax(-1) if as_probs else logits).to(self.dtype),)


def fixed_seed(device: torch.device) -> dict[str, Tensor]:
    """As tensors, which both libraries can capture in a graph."""
    return dict(seed=torch.tensor([1], device=device), offset=torch.tensor([0], device=device))


def allowed(
    probs: Tensor,
    tokens: Tensor,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float = 0.0,
    filter_apply_order: str = "top_k_first",
    slack: float = ROUNDING,
) -> Tensor:
    """Whether the filters keep each row's token. All that tie at the k-th place pass, as some do in FlashInfer."""
    own = probs.gather(1, tokens.long()[:, None])
    k = torch.as_tensor(top_k, device=probs.device).expand(len(probs))[:, None].long()
    in_top_k = probs >= probs.topk(int(k.max())).values.gather(1, k - 1) if k.any() else probs >= 0
    total = (probs if filter_apply_order == "joint" else probs * in_top_k).sum(1)
    in_top_p = (probs * (probs > own)).sum(1) < (top_p + slack) * total
    in_min_p = own[:, 0] > min_p * (1 - slack) * probs.amax(1)
    return in_top_k.gather(1, tokens.long()[:, None])[:, 0] & in_top_p & in_min_p


def check_tokens(probs: Tensor, tokens: Tensor, **filters: Any) -> None:
    assert tokens.shape == probs.shape[:1], f"{len(probs)} rows gave tokens of shape {tuple(tokens.shape)}"
    assert ((tokens >= 0) & (tokens < probs.shape[1])).all(), "a token is outside the vocabulary"
    assert allowed(probs, tokens, **filters).all(), "a token is one that a filter rules out"


def _filter_label(top_k: int = 0, top_p: float = 0, min_p: float = 0, filter_apply_order: str = "") -> str:
    if filter_apply_order == "joint":
        return "joint"
    parts = {"top-k": top_k, "top-p": top_p, "min-p": min_p}
    return " ".join(name + str(value).lstrip("0") for name, value in parts.items() if value) or "unfiltered"


def sampler(group: str, scores: Scores, source: str, **filters: Any) -> Row:
    """The sampler from `source`, "logits" or "probs", that takes these `filters`."""
    function = (
        "".join(f"{name}_" for name in ("top_k", "top_p", "min_p") if name in filters) + f"sampling_from_{source}"
    )
    from_probs, label = source == "probs", _filter_label(**filters)

    def setup(library: Any, device: torch.device) -> Call:
        return partial(getattr(library, function), **filters, **fixed_seed(device))

    def expect(given: Tensor) -> Check:
        return partial(check_tokens, given.double() if from_probs else given.double().softmax(-1), **filters)

    return Row(
        group=group,
        name=f"from probs {scores.label} {label}" if from_probs else f"{label} logits {scores.label}",
        make_inputs=partial(scores.make, as_probs=from_probs),
        expect=expect,
        **ours_and_flashinfer("fi_core.ops", setup),
        nbytes=scores.count * scores.dtype.itemsize,
    )
