"""Templates of the denoise step. Only fi-trace loads this."""

from functools import partial

from fi_trace import Const, Scalar, Tensor, TraceTemplate, Var

_per_position = partial(Tensor, ["batch_size", "block_size"])
_AXES: dict[str, Var | Const] = {
    "batch_size": Var("Requests."),
    "block_size": Const("The positions that are denoised together.", "b"),
    "vocab_size": Const("Tokens in the vocabulary.", "v"),
}
_LOGITS = Tensor(["batch_size", "block_size", "vocab_size"], description="Scores before the softmax.")
_MASK_ID = Scalar("int32", description="The token that marks a position as masked.")
_TOKENS = partial(_per_position, description="Each request's block.")

_SAMPLING: dict[str, Tensor | Scalar] = {}
_CONSTRAINTS = []
for _name, _dtype, _about in (
    ("temperature", "float32", "Divides the logits; 0 takes the likeliest token."),
    ("seed", "int64", "The key of the Philox generator."),
    ("offset", "int64", "The counter of the Philox generator."),
):
    _AXES[f"num_{_name}s"] = Var("1, or one for each request.")
    _SAMPLING[_name] = Scalar(_dtype, description=_about)
    _SAMPLING[f"{_name}s"] = Tensor(
        [f"num_{_name}s"], dtype=_dtype, optional=True, save=True, description=f"Overrides {_name}."
    )
    _CONSTRAINTS.append(f"num_{_name}s in (1, batch_size)")

_PROPOSAL = {
    "candidates": _per_position(dtype_from="tokens", dtype="int32", description="The proposed tokens."),
    "confidence": _per_position(dtype="float32", save=True, description="Each candidate's probability."),
    "entropy": _per_position(dtype="float32", save=True, description="Of each position, in nats."),
}
_RULE = {
    "at_least": Scalar("int32", description="How many of the best candidates are always accepted."),
    "threshold": Scalar(optional=True, description="A confidence above this is accepted."),
    "budget": Scalar(optional=True, description="The lowest entropies that sum to no more than this are accepted."),
}
_ACCEPTED = {
    "new_tokens": _per_position(param="tokens", dtype_from="tokens", description="With the accepted candidates."),
    "done": Tensor(["batch_size"], dtype="bool", description="Whether no mask is left."),
}
_template = partial(TraceTemplate, "denoise", _AXES, constraints=_CONSTRAINTS)

TEMPLATES = {
    "propose": _template(
        {"logits": _LOGITS, "tokens": _TOKENS(optional=True), "mask_id": _MASK_ID, **_SAMPLING},
        _PROPOSAL,
        name_prefix="denoise_propose",
        description="A candidate, its probability and the entropy for each masked position.",
    ),
    "accept": _template(
        {"tokens": _TOKENS(), **_PROPOSAL, "mask_id": _MASK_ID, **_RULE},
        _ACCEPTED,
        name_prefix="denoise_accept",
        description="Writes the best candidates over the masks.",
    ),
    "denoise_step": _template(
        {"logits": _LOGITS, "tokens": _TOKENS(), "mask_id": _MASK_ID, **_SAMPLING, **_RULE},
        _ACCEPTED | _PROPOSAL,
        name_prefix="denoise_step",
        description="Proposes a token for each masked position, and writes the best over the masks.",
    ),
}
