"""What the tests of the causal and the block-diffusion engine share."""

import copy
import random

import torch
import transformers
from click.testing import CliRunner

from fi_generate import Request
from fi_generate.cli import main

TINY = dict(
    model_type="llama",
    vocab_size=200,
    hidden_size=64,
    intermediate_size=96,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=512,
)


def seeded_oracle(settings, device="cpu"):
    """A transformers model in fp32 whose weights, norms and biases too, are random and exact in bf16."""
    with torch.device(device):
        oracle = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**copy.deepcopy(settings)), dtype=torch.float32
        )
    for name, weight in oracle.requires_grad_(False).named_parameters():
        weight.copy_((torch.randn_like(weight) * weight.shape[-1] ** -0.5 + name.endswith("norm.weight")).bfloat16())
    return oracle.eval()


def with_fp8_rounding(oracle):
    """A copy whose layers' projections round their weights and inputs to e4m3, with a scale for each row."""

    def rounded(x):
        scale = x.float().abs().amax(-1, keepdim=True) / 448
        return ((x / scale).to(torch.float8_e4m3fn).float() * scale).to(x.dtype)

    oracle = copy.deepcopy(oracle)
    for module in oracle.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.copy_(rounded(module.weight))
            module.register_forward_pre_hook(lambda _, inputs: rounded(*inputs))
    return oracle


def random_requests(lengths, new_tokens, vocab_size=TINY["vocab_size"], **options):
    draw = random.Random(0)
    pairs = zip(lengths, new_tokens, strict=True)
    return [Request(draw.choices(range(vocab_size), k=length), count, **options) for length, count in pairs]


def finish(engine, requests):
    for request in requests:
        engine.add(request)
    list(engine.generate())
    return [request.output for request in requests]


def order_of_tokens(engine, early, late):
    """Whose each token is, when `late` is added after the first."""
    engine.add(early)
    order = []
    for request, _ in engine.generate():
        order.append(request)
        if len(order) == 1:
            engine.add(late)
    return order


def command(*arguments, program=main):
    return CliRunner().invoke(program, list(map(str, arguments)), catch_exceptions=False)
