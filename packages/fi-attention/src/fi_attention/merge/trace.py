"""Templates of the merges. Only fi-trace loads this."""

from fi_trace import Const, Tensor, TraceTemplate, Var

_AXES: dict[str, Var | Const] = {
    "seq_len": Var("Tokens."),
    "num_states": Var("States of each token."),
    "num_heads": Const("Heads.", "h"),
    "head_dim": Const("Features of a head.", "d"),
}
_ROWS = ["seq_len", "num_heads"]


def _state(v: str, s: str, rows: list[str] = _ROWS) -> dict[str, Tensor]:
    return {
        v: Tensor([*rows, "head_dim"], description="Attention's output over some of the keys."),
        s: Tensor(rows, dtype="float32", description="Its log-sum-exp, in base 2."),
    }


def _merge(name: str, inputs: dict[str, Tensor], v_out: str = "v_out", s_out: str = "s_out") -> TraceTemplate:
    first = next(iter(inputs))
    outputs = {
        "v_merged": Tensor([*_ROWS, "head_dim"], param=v_out, dtype_from=first, description="The output over all."),
        "s_merged": Tensor(_ROWS, param=s_out, dtype="float32", description="Its log-sum-exp, in base 2."),
    }
    description = "Merges the results of attention over separate sets of keys."
    return TraceTemplate("cascade_merge", _AXES, inputs, outputs, name_prefix=name, description=description)


_MASK = Tensor(["seq_len"], dtype="bool", optional=True, save=True, description="False keeps a token's first state.")
TEMPLATES = {
    "merge_state": _merge("merge_state", _state("v_a", "s_a") | _state("v_b", "s_b")),
    "merge_state_in_place": _merge(
        "merge_state_in_place", _state("v", "s") | _state("v_other", "s_other") | {"mask": _MASK}, "v", "s"
    ),
    "merge_states": _merge("merge_states", _state("v", "s", ["seq_len", "num_states", "num_heads"])),
}
