"""A real model with our routing and experts in it. It downloads 2.7 GB, and runs only if pytest is given this file."""

import torch
import transformers

from fi_moe import moe, prepare_experts, route

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


class OurExperts(torch.nn.Module):
    def __init__(self, theirs):
        super().__init__()
        self.router = theirs.router
        self.experts = prepare_experts(theirs.experts.gate_up_proj, theirs.experts.down_proj, pairing="gate_first")

    def forward(self, hidden):
        rows = hidden.flatten(0, -2)
        return moe(rows, route(rows @ self.router.weight.T, self.router.top_k), self.experts).view_as(hidden)


def test_granite_gives_the_greedy_tokens_of_transformers():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, experts_implementation="eager"
    )
    prompt = tokenizer("The three largest planets of the solar system are", return_tensors="pt")

    def generate():
        return model.generate(**prompt, do_sample=False, min_new_tokens=32, max_new_tokens=32)[0].tolist()

    theirs = generate()
    for layer in model.model.layers:
        layer.block_sparse_moe = OurExperts(layer.block_sparse_moe)
    assert generate() == theirs
    assert "Jupiter" in tokenizer.decode(theirs)
