from functools import partial

import torch

from fi_core import ops
from fi_core.examples import Bound, Example, Inputs

_LENGTHS = [5000, 0, 17, 4097, 2048]


def _top_k(make: Inputs) -> Bound:
    return partial(ops.top_k, make.normal(7, 32000), 50, sorted=True)


def _paged(make: Inputs) -> Bound:
    scores, table = make.normal(5, 5000, dtype=torch.float32), make.permutation(5 * 79).view(5, 79)
    return partial(ops.top_k_page_table_transform, scores, table, make.indices(_LENGTHS), 2048, page_size=64)


def _ragged(make: Inputs) -> Bound:
    scores, offsets = make.normal(5, 5000, dtype=torch.float32), make.indices([0, 5000, 5000, 5017, 9114])
    return partial(ops.top_k_ragged_transform, scores, offsets, make.indices(_LENGTHS), 2048)


EXAMPLES: dict[str, Example] = {"top-k": _top_k, "top-k into pages": _paged, "top-k into a ragged cache": _ragged}
