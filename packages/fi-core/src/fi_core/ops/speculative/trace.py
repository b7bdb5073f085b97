"""The template of chain verification. Only fi-trace loads this."""

from fi_trace import Const, Scalar, Tensor, TraceTemplate, Var


def _before(description: str) -> Tensor:
    return Tensor(["batch_size"], dtype="int32", optional=True, description=description)


def _per_request(name: str) -> Tensor:
    return Tensor([f"num_{name}s"], dtype="int64", optional=True, description=f"Overrides {name}.")


_VERIFY_CHAIN = TraceTemplate(
    "speculative_sampling",
    {
        "batch_size": Var("Requests."),
        "num_drafts": Var("Draft tokens of a request."),
        "num_positions": Var("One more than the drafts."),
        "vocab_size": Const("Tokens in the vocabulary.", "v"),
        "num_seeds": Var("1, or one for each request."),
        "num_offsets": Var("1, or one for each request."),
    },
    {
        "draft_probs": Tensor(
            ["batch_size", "num_drafts", "vocab_size"], dtype="float32", description="What the drafts were drawn from."
        ),
        "draft_token_ids": Tensor(["batch_size", "num_drafts"], dtype="int32", description="The drafts."),
        "target_probs": Tensor(
            ["batch_size", "num_positions", "vocab_size"], dtype="float32", description="What the tokens must follow."
        ),
        "accepted_before": _before("Added to accepted."),
        "emitted_before": _before("Added to emitted."),
        "seed": Scalar("int64", description="The key of the Philox generator."),
        "seeds": _per_request("seed"),
        "offset": Scalar("int64", description="The counter of the Philox generator."),
        "offsets": _per_request("offset"),
    },
    {
        "tokens": Tensor(
            ["batch_size", "num_positions"], dtype="int32", description="The kept drafts, one more token, and -1s."
        ),
        "accepted": Tensor(
            ["batch_size"], dtype="int32", dtype_from="accepted_before", description="Drafts that pass their own test."
        ),
        "emitted": Tensor(["batch_size"], dtype="int32", dtype_from="emitted_before", description="Drafts kept."),
    },
    name_prefix="chain_speculative_sampling",
    constraints=["num_positions == num_drafts + 1", "num_seeds in (1, batch_size)", "num_offsets in (1, batch_size)"],
    description="Keeps drafts up to the first rejection, and draws one more token. The seed and offset decide both.",
)

TEMPLATES = {"verify_chain": _VERIFY_CHAIN}
