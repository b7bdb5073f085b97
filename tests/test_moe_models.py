"""Seeded small layers of real models, against transformers."""

import copy

import pytest
import torch

from fi_core.testing import assert_matches
from fi_moe import moe, prepare_experts, route

transformers = pytest.importorskip("transformers")
HIDDEN, INTERMEDIATE = 256, 128


def seeded(family, name, config):
    """In fp32, with values that bf16 holds."""
    config._experts_implementation = "eager"
    layer = getattr(pytest.importorskip(f"transformers.models.{family}.modeling_{family}"), name)(config)
    for tensor in layer.state_dict().values():
        tensor.copy_((torch.randn(tensor.shape) / (4 if tensor.ndim == 1 else 12)).bfloat16())
    return layer.requires_grad_(False)


def gate_first(experts):
    return prepare_experts(experts.gate_up_proj, experts.down_proj, pairing="gate_first")


def qwen3():
    config = transformers.Qwen3MoeConfig(
        hidden_size=HIDDEN, moe_intermediate_size=INTERMEDIATE, num_experts=32, num_experts_per_tok=4,
        norm_topk_prob=True,
    )  # fmt: skip

    def ours(layer, x):
        return moe(x, route(x.float() @ layer.gate.weight.float().T, 4), gate_first(layer.experts))

    return seeded("qwen3_moe", "Qwen3MoeSparseMoeBlock", config), "gate", ours


def deepseek_v3():
    config = transformers.DeepseekV3Config(
        hidden_size=HIDDEN, moe_intermediate_size=INTERMEDIATE, n_routed_experts=32, num_experts_per_tok=4, n_group=4,
        topk_group=2, routed_scaling_factor=2.5, norm_topk_prob=True,
    )  # fmt: skip

    def ours(layer, x):
        logits, bias = x.float() @ layer.gate.weight.float().T, layer.gate.e_score_correction_bias
        routing = route(logits, 4, "deepseek_v3", bias=bias, groups=4, kept_groups=2, scale=2.5)
        return moe(x, routing, gate_first(layer.experts)) + layer.shared_experts(x)

    return seeded("deepseek_v3", "DeepseekV3MoE", config), "gate", ours


def gpt_oss():
    config = transformers.GptOssConfig(
        hidden_size=HIDDEN, intermediate_size=INTERMEDIATE, num_local_experts=32, num_experts_per_tok=4
    )

    def ours(layer, x):
        theirs, router = layer.experts, layer.router
        experts = prepare_experts(
            theirs.gate_up_proj.mT, theirs.down_proj.mT, b1=theirs.gate_up_proj_bias, b2=theirs.down_proj_bias,
            pairing="alternating", alpha=theirs.alpha, beta=1.0, limit=theirs.limit,
        )  # fmt: skip
        return moe(x, route(x.float() @ router.weight.float().T + router.bias, 4), experts)

    return seeded("gpt_oss", "GptOssMLP", config), "router", ours


def their_result(layer, x):
    result = layer(x[None])
    return (result[0] if isinstance(result, tuple) else result)[0]


@pytest.mark.parametrize("model", [qwen3, deepseek_v3, gpt_oss])
def test_a_layer_matches_transformers(model, device):
    layer, router, ours = model()
    x = (3 * torch.randn(32, HIDDEN)).bfloat16()  # large enough to reach gpt-oss's limit
    exact, narrow = their_result(layer, x.float()), copy.deepcopy(layer).bfloat16()
    # The baseline routes in fp32: another choice of experts would be an error large enough to excuse anything.
    getattr(narrow, router).register_forward_hook(lambda *_: getattr(layer, router)(x.float()))
    baseline = their_result(narrow, x)
    assert_matches(ours(narrow.to(device), x.to(device)), exact, baseline)
