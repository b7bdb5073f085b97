"""The template of `concat_mla_k`. Only fi-trace loads this."""

from fi_trace import Const, Tensor, TraceTemplate, Var

TEMPLATES = {
    "concat_mla_k": TraceTemplate(
        "concat",
        {
            "num_tokens": Var("Tokens."),
            "num_heads": Const("Key heads.", "h"),
            "nope_dim": Const("Features that each head has of its own.", "nope"),
            "rope_dim": Const("Features that the heads share.", "rope"),
            "num_rope_heads": Const("Always 1.", ""),
            "head_dim": Const("Features of a whole key.", ""),
        },
        {
            "k_nope": Tensor(["num_tokens", "num_heads", "nope_dim"], description="Each head's own part."),
            "k_rope": Tensor(["num_tokens", "num_rope_heads", "rope_dim"], description="The shared part."),
        },
        {"k": Tensor(["num_tokens", "num_heads", "head_dim"], dtype_from="k_nope", description="The whole keys.")},
        name_prefix="concat_mla_k",
        constraints=["head_dim == nope_dim + rope_dim"],
        description="Joins the two parts of MLA's keys.",
    )
}
