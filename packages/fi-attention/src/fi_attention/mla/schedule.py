"""Sizes latent attention's launches, as grouped-query attention with one KV head."""

import functools
import math
from typing import Any

import torch

from fi_attention.gqa.schedule import Pieces, check_queries, refuse_fp32, size_pieces
from fi_attention.gqa.specs import FEW_ROWS, Layer, Planned, general
from fi_attention.mla import specs
from fi_core import Card
from fi_core.checks import MAX_COUNT, check_size

# Latent keys are wide, so splitting any more than these repays the launch of the merge.
_NEVER_SPLIT_KEYS = 128
# The share of their waves that equally long tiles must fill for splits to gain nothing.
_FULL_ENOUGH = 0.75


def _pieces(layer: Layer, kernels: Planned, requests: int, tokens: int, keys: int) -> Pieces:
    heads = layer.full_group // kernels.group
    waves = tokens * heads / kernels.workers
    if layer.has_slots and waves >= _FULL_ENOUGH * math.ceil(waves):
        keys = 0
    pieces = size_pieces(layer, kernels, heads, requests, tokens, keys, _NEVER_SPLIT_KEYS)
    # The merge lays out its jobs by the rows that a partial result may have.
    slots, _, rows, width = pieces.partials_shape
    width = specs.packed_width(layer) if kernels.attend.compiler == "cute" else width
    most_queries = tokens if layer.q_indptr else tokens // max(requests, 1)
    return pieces._replace(partials_shape=(slots, heads, min(rows, most_queries * kernels.group), width))


def _hopper(layer: Layer, requests: int, tokens: int, keys: int) -> Pieces | None:
    """Three requests for each lane take longer to describe than one, but much less than a planner."""
    usual, wide = specs.hopper(layer, 1), specs.hopper(layer, 3)
    if usual is None or wide is None:
        return None
    if requests >= usual.direct_requests and not (pieces := _pieces(layer, wide, requests, tokens, keys)).section:
        return pieces
    return _pieces(layer, usual, requests, tokens, keys)


@functools.lru_cache(4096)  # spares every layer after the first this arithmetic
def schedule(
    card: Card, q_shape: torch.Size, k_shape: torch.Size, rope_size: int, requests: int, entries: int, *kinds: Any
) -> tuple[Pieces | None, Pieces]:
    """The Hopper kernel's way and the general one's. `entries` bounds a request's pages or slots."""
    (tokens, heads, size), (pages, page_size, _) = q_shape, k_shape
    layer = Layer(card, size, size, heads, page_size, *kinds)._replace(rope_size=rope_size)
    refuse_fp32(layer)
    check_queries(tokens, heads, requests)
    if layer.has_slots:
        check_size("slots", entries, "columns", MAX_COUNT)
        check_size("cache", pages * page_size, "slots", MAX_COUNT)
    sizes = requests, tokens, entries if layer.has_slots else entries * page_size
    hopper = _hopper(layer, *sizes) if pages else None  # the copy engine needs a cache that exists
    few_rows = layer.has_slots or tokens * heads <= FEW_ROWS * requests
    return hopper, _pieces(layer, general(layer, few_rows), *sizes)
