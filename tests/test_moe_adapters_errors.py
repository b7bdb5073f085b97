import re
from functools import partial

import pytest
import torch

import fi_moe
from moe_adapter_cases import BF16, DEEPSEEK, E4M3, Layer, run

CALLS = {
    "bf16": lambda: Layer().trtllm(in_blocks=True),
    "bf16 routed": lambda: Layer().trtllm(True, in_blocks=True),
    "deepseek": lambda: Layer(DEEPSEEK, "fp8_1x128").trtllm(is_shuffled=False),
    "mxfp8": lambda: Layer("mxfp8", "mxfp8").trtllm(True),
    "fp8": lambda: Layer("fp8", "fp8").trtllm(),
    "fp4": lambda: Layer("mxfp4", "mxfp8", is_biased=True).trtllm(),
    "fp4 routed": lambda: Layer("nvfp4", "nvfp4").trtllm(True),
    "cutlass": lambda: Layer(first=4, is_biased=True).cutlass(),
    "cutlass fp8": lambda: Layer("fp8", "fp8", first=4).cutlass(),
    "cutlass deepseek": lambda: Layer(DEEPSEEK, first=4).cutlass(),
    "cutlass mxfp4": lambda: Layer("mxfp4", first=4).cutlass(),
    "cute_dsl": lambda: Layer().cute_dsl(),
    "router": lambda: partial(
        fi_moe.fused_topk_deepseek, scores=zeros(7, 8), bias=zeros(8), n_group=2, topk_group=1, topk=2,
        routed_scaling_factor=1.0, topk_values=zeros(7, 2), topk_indices=zeros(7, 2, dtype=torch.int32),
    ),
}  # fmt: skip
zeros = torch.zeros
ODD_WEIGHT = dict(intermediate_size=4, gemm1_weights=zeros(4, 8, 256, dtype=E4M3))


def bytes_of(*shape):
    return zeros(shape, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "changes", "message"),
    [
        ("bf16", dict(routing_logits=zeros(7, 6)), "routing_logits has shape (7, 6), but needs (7, 8)"),
        ("bf16", dict(routing_method_type=10), "routing_method_type is 10"),
        ("bf16", dict(routing_method_type=2, n_group=3), "n_group is 3"),
        ("bf16", dict(top_k=9), "top_k is 9, but must be from 1 to 8"),
        ("bf16", dict(local_expert_offset=5), "local_expert_offset is 5, but must be from 0 to 4"),
        ("bf16", dict(gemm1_weights=zeros(4, 256, 256, dtype=BF16)), "(4, 256, 256), but needs (4, 4, 256, 64)"),
        ("bf16", dict(intermediate_size=64), "gemm1_weights has shape (4, 4, 256, 64), but needs (4, 4, 128, 64)"),
        ("bf16", dict(weight_layout=fi_moe.WeightLayout.MajorMn), "but must be MajorK (0) or BlockMajorK (2)"),
        ("bf16", dict(use_shuffled_weight=False), "use_shuffled_weight is False, but bf16 weights need True"),
        ("bf16", dict(activation_type=11), "activation_type is InvalidType"),
        ("bf16", dict(activation_type=4, gemm1_beta=zeros(4)), "gemm1_beta is given, but needs an activation_type of"),
        ("bf16", dict(gemm1_alpha=zeros(8)), "gemm1_alpha has shape (8,), but needs one element or (4,)"),
        ("bf16", dict(output=zeros(7, 256)), "output has dtype torch.float32, but needs torch.bfloat16"),
        ("bf16", dict(output=zeros(7, 256, dtype=BF16), do_finalize=False), "output is given, but needs do_finalize"),
        ("bf16", dict(routing_replay_out=zeros(6, 2, dtype=torch.int16)), "routing_replay_out has shape (6, 2)"),
        ("bf16 routed", dict(routing_replay_out=zeros(6, 2, dtype=torch.int16)), "routing_replay_out has shape (6, 2)"),
        ("bf16 routed", dict(top_k=3), "topk_ids has shape (7, 2), but needs (7, 3)"),
        ("bf16 routed", dict(topk_ids=(zeros(7, 2).int(), zeros(7, 1))), "topk_ids[1] has shape (7, 1), but needs"),
        ("deepseek", dict(hidden_states_scale=zeros(7, 2)), "_scale has shape (7, 2), but needs shape (2, 7)"),
        ("deepseek", dict(gemm2_weights_scale=zeros(4, 1, 2)), "has shape (4, 1, 2), but needs (4, 2, 1)"),
        ("deepseek", dict(fp8_quantization_type=0), "fp8_quantization_type is 0"),
        ("mxfp8", dict(use_shuffled_weight=False), "use_shuffled_weight is False, but mxfp8 weights need True"),
        ("fp8", dict(use_routing_scales_on_input=True), "top_k is 2, but use_routing_scales_on_input needs 1"),
        ("fp8", dict(output2_scales_scalar=zeros(3)), "output2_scales_scalar has shape (3,)"),
        ("fp4", dict(hidden_states=zeros(7, 256, dtype=BF16)), "hidden_states_scale is given, but must be None"),
        ("fp4", dict(gemm1_weights_scale=bytes_of(4, 256, 4)), "(4, 256, 8) for MXFP4 or (4, 256, 16) for NVFP4"),
        ("fp4", dict(gemm2_weights_scale=bytes_of(4, 256, 8)), "has 8192 scales, but needs (4, 256, 4)"),
        ("fp4", dict(gemm2_weights_scale=bytes_of(4, 4, 256).mT), "gemm2_weights_scale has strides"),
        ("fp4", dict(gemm1_bias=zeros(4, 128)), "gemm1_bias has shape (4, 128), but needs (4, 256)"),
        ("cutlass", dict(ep_rank=2), "ep_rank is 2, but must be from 0 to 1"),
        ("cutlass", dict(output_dtype=torch.int8), "output_dtype is torch.int8"),
        ("cutlass", dict(quant_scales=[zeros(4)]), "quant_scales has 1 items, but 16-bit weights need 0"),
        ("cutlass", dict(token_final_scales=zeros(7, 3)), "token_final_scales has shape (7, 3), but needs (7, 2)"),
        ("cutlass", dict(fc2_expert_biases=zeros(256)), "fc2_expert_biases has shape (256,), but needs (4, 256)"),
        ("cutlass", dict(activation_type=6), "fc1_expert_weights has shape (4, 256, 256), but needs (4, 128, 256)"),
        ("cutlass fp8", dict(quant_scales=[zeros(4), zeros(2), zeros(4), zeros(1)]), "quant_scales[1] has shape (2,)"),
        ("cutlass fp8", dict(input=zeros(7, 256, dtype=BF16)), "input has dtype torch.bfloat16, but FP8 weights need"),
        ("cutlass deepseek", dict(use_deepseek_fp8_block_scale=False), "or use_deepseek_fp8_block_scale"),
        ("cutlass deepseek", dict(use_w4_group_scaling=True), "exclude each other"),
        ("cutlass mxfp4", dict(quant_scales=[bytes_of(4, 256, 8)] * 2), "(4, 256, 8), but needs (4, 4, 2, 16, 16)"),
        ("deepseek", dict(use_shuffled_weight=True, **ODD_WEIGHT), "has 8 rows, but needs a multiple of 16"),
        ("cute_dsl", dict(w2_weight=zeros(4, 256, 48, dtype=BF16)), "w2_weight has 48 columns"),
        ("cute_dsl", dict(num_local_experts=None, local_expert_offset=0), "(4, 256, 256), but needs (8, 256, 256)"),
        ("cute_dsl", dict(activation_type=8, swiglu_limit=7.0), "swiglu_limit is given"),
        ("cute_dsl", dict(top_k=1), "token_selected_experts has shape (7, 2), but needs (7, 1)"),
        ("router", dict(topk=5), "topk is 5, but must be from 1 to 4"),
        ("router", dict(topk_indices=zeros(7, 2)), "topk_indices has dtype torch.float32, but needs torch.int32"),
    ],
    ids=lambda value: ", ".join(value) if isinstance(value, dict) else value[:16],
)  # fmt: skip
def test_bad_input(call, changes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        run(CALLS[call](), **changes)


@pytest.mark.parametrize("call", CALLS)
def test_each_tensor_is_named_when_its_type_or_dtype_is_wrong(call):
    call = CALLS[call]()
    for name, value in call.keywords.items():
        if isinstance(value, torch.Tensor):
            for wrong, error in (value.tolist(), TypeError), (value.double(), ValueError):
                with pytest.raises(error, match=f"^{name} "):
                    run(call, **{name: wrong})


@pytest.mark.parametrize("is_routed", [False, True], ids=["logits", "ids"])
class TestFp4:
    @pytest.mark.parametrize("dtype", [BF16, E4M3])
    def test_other_weights_are_sent_to_their_own_function(self, is_routed, dtype):
        given = dict(gemm1_weights=zeros(4, 256, 256, dtype=dtype), gemm1_weights_scale=None, gemm2_weights_scale=None)
        with pytest.raises(ValueError, match=r"gemm1_weights has dtype .* trtllm_bf16_moe"):
            run(Layer("mxfp4").trtllm(is_routed), **given)

    @pytest.mark.parametrize(
        ("x_format", "format", "right", "wrong"), [("mxfp8", "mxfp4", 8, 16), ("nvfp4",) * 2 + (16, 8)]
    )
    def test_quantised_states_need_their_scales(self, is_routed, x_format, format, right, wrong):
        call = Layer(format, x_format).trtllm(is_routed)
        del call.keywords["hidden_states_scale"]
        for given in {}, *({"hidden_states_scale": x} for x in (None, bytes_of(7, wrong), bytes_of(7 * wrong))):
            with pytest.raises(ValueError, match=rf"hidden_states_scale .* needs shape \(7, {right}\)"):
                run(call, **given)

    def test_what_follows_the_scales_is_still_required(self, is_routed):
        for name in "gemm1_weights", "gemm2_weights_scale", "num_experts", "top_k", "intermediate_size":
            call = Layer("mxfp4").trtllm(is_routed)
            del call.keywords[name]
            with pytest.raises(TypeError, match=f"^{name} is a NoneType"):
                call()

    def test_scales_that_fit_both_formats_are_refused(self, is_routed):
        with pytest.raises(ValueError, match="needs over 64 to tell MXFP4 from NVFP4"):
            run(Layer("nvfp4", hidden=64).trtllm(is_routed))


@pytest.mark.parametrize(
    ("call", "name", "value"),
    [
        *(("bf16", "activation_type", number) for number in (0, 1, 2, 7, 9, 10, 12, 13)),
        *(("bf16", "routing_method_type", method) for method in (11, fi_moe.RoutingMethodType.LogitBiasSigmoid)),
        *((call, "gemm1_lora_delta", zeros(1)) for call in ("bf16 routed", "mxfp8", "fp4 routed")),
        *((call, "per_token_scale", zeros(7)) for call in ("fp4", "fp4 routed")),
        *((call, "num_fused_shared_experts", 1) for call in ("deepseek", "fp4")),
        *(("cutlass", name, zeros(4)) for name in ("input_sf", "situ_beta", "situ_linear_beta")),
        *(("cutlass", name, 2) for name in ("cluster_size", "cluster_rank")),
        *(("cutlass", name, True) for name in ("enable_alltoall", "min_latency_mode", "use_mxfp8_act_scaling")),
        *(("cutlass", name, True) for name in ("use_packed_weights", "use_wfp4afp8_humming")),
        ("cutlass", "fc1_expert_weights", zeros(4, 256, 16, dtype=torch.int64)),
        ("cutlass fp8", "use_w4_group_scaling", True),
        *(("cute_dsl", name, 4.0) for name in ("situ_beta", "situ_linear_beta")),
    ],
)
def test_options_that_are_not_implemented(call, name, value):
    with pytest.raises(NotImplementedError, match=f"^{name} "):
        run(CALLS[call](), **{name: value})


def test_the_interleave_helpers_take_only_mxfp4():
    with pytest.raises(NotImplementedError, match="quant_type is 'int4'"):
        fi_moe.interleave_moe_weights_for_sm90_mixed_gemm(bytes_of(1, 64, 64), "int4")
    with pytest.raises(NotImplementedError, match="group_size is 128"):
        fi_moe.interleave_moe_scales_for_sm90_mixed_gemm(bytes_of(1, 64, 4), 128)
    with pytest.raises(ValueError, match="multiples of 64 rows and 4 columns"):
        fi_moe.interleave_moe_scales_for_sm90_mixed_gemm(bytes_of(1, 64, 90))


@pytest.mark.parametrize("index", range(3))
def test_no_fp8_scale_that_counts_may_be_left_out(index):
    call = CALLS["cutlass fp8"]()
    call.keywords["quant_scales"][index] = None
    with pytest.raises(TypeError, match=re.escape(f"quant_scales[{index}] is a NoneType")):
        call()
    with pytest.raises(TypeError, match="quant_scales is a float"):
        call(quant_scales=1.0)
