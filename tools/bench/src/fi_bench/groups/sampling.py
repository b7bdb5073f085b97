"""Drawing the next token from fp32 logits or probabilities."""

import random
from dataclasses import replace
from typing import Any

import torch

from fi_bench.row import Row, draw_dtype, draw_size
from fi_bench.samplers import FLAT, PEAKED, USUAL, Scores, sampler

VOCABULARIES = (32000, 49152, 50257, 128256, 129280, 151936, 201088, 262144)


def _common_forms(top_k: int, top_p: float) -> list[tuple[str, dict[str, Any]]]:
    both = dict(top_k=top_k, top_p=top_p)
    joint = dict(both, filter_apply_order="joint")
    return [("logits", both), ("probs", dict(top_p=top_p)), ("probs", dict(top_k=top_k)), ("probs", joint)]


def rows() -> list[Row]:
    forms = _common_forms(50, 0.9)
    return [
        sampler("sampling", Scores(batch), source, **filters) for batch in (1, 64, 256) for source, filters in forms
    ]


def _draw(rng: random.Random) -> Row:
    top_k, top_p = rng.choice([20, 40, 50, 64, 1000]), rng.choice([0.8, 0.9, 0.95])
    other_filters: list[dict[str, Any]] = [{}, dict(min_p=rng.choice([0.02, 0.1])), dict(top_k=top_k, top_p=top_p)]
    forms = [*_common_forms(top_k, top_p), ("logits", {}), *(("probs", filters) for filters in other_filters)]
    source, filters = rng.choice(forms)
    dtype = draw_dtype(rng) if source == "logits" and rng.random() < 0.5 else torch.float32
    scores = Scores(draw_size(rng, 1, 512), rng.choice(VOCABULARIES), dtype, rng.choice([FLAT, USUAL, USUAL, PEAKED]))
    row = sampler("sampling", scores, source, **filters)
    joint_settings = f" k{top_k} p{top_p}" * ("filter_apply_order" in filters)
    return replace(row, name=f"{row.name}{joint_settings} v{scores.vocab}")


DRAWS = [_draw]
