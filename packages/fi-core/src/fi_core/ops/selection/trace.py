"""The template of top-k and its transforms. Only fi-trace loads this."""

from typing import Any

from fi_trace import Const, Tensor, TraceTemplate, Var

_AXES: dict[str, Var | Const] = {
    "num_rows": Var("Rows of scores."),
    "max_len": Var("Columns of scores."),
    "batch_size": Var("Rows of the page table."),
    "max_pages": Var("Columns of the page table."),
    "k": Const("Scores to select in each row.", "k"),
}
_RESULTS = ["num_rows", "k"]


def _per_row(description: str, optional: bool = False) -> Tensor:
    return Tensor(["num_rows"], dtype="int32", optional=optional, description=description)


_SCORES = {"scores": Tensor(["num_rows", "max_len"], dtype="float32", description="NaN ranks as -inf.")}
_SPANS = {
    "lengths": _per_row("How many scores a row has."),
    "starts": _per_row("The column of a row's first score.", optional=True),
}
_TABLE = {
    "page_table": Tensor(["batch_size", "max_pages"], dtype="int32", description="The pages of each request."),
    "table_rows": _per_row("The request of each row; by default, its own number.", optional=True),
    "table_starts": _per_row("The table's column for a row's first score.", optional=True),
}
_TOP_K = {
    "values": Tensor(_RESULTS, dtype_from="scores", description="The largest scores."),
    "indices": Tensor(_RESULTS, dtype="int64", description="Their columns."),
}
_TRANSFORMED = {
    "mapped": Tensor(_RESULTS, dtype="int32", description="Where the largest scores' tokens lie, padded with -1."),
    "indices": Tensor(_RESULTS, dtype="int32", optional=True, description="Their places from the row's start."),
}


def _select(**given: Any) -> TraceTemplate:
    if given["page_table"] is not None:
        name, inputs, outputs = "top_k_page_table_transform", _SCORES | _SPANS | _TABLE, _TRANSFORMED
    elif given["offsets"] is not None:
        offsets = {"offsets": _per_row("Added to a row's indices.")}
        name, inputs, outputs = "top_k_ragged_transform", _SCORES | _SPANS | offsets, _TRANSFORMED
    else:
        name, inputs, outputs = "top_k", _SCORES, _TOP_K
    return TraceTemplate(
        "top_k",
        _AXES,
        inputs,
        outputs,
        name_prefix=name,
        defaults={"last_wins": False, "largest_first": False, "page_size": 1},
        description="Selects the k largest scores of each row, exactly.",
    )


TEMPLATES = {"select": _select}
