"""Layers with plain weights, their results by formula, and the arguments that engines make of them."""

from dataclasses import dataclass
from functools import partial

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

import fi_gemm
import fi_moe
from fi_core.testing import assert_matches
from fi_moe import ActivationType

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
DEEPSEEK = "fp8_128x128"
SCALED = ("fp8", "nvfp4")  # formats with a global scale


def on(device, arguments):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), arguments)


def each_expert(function, tensor, *arguments):
    return torch.stack([function(matrix, *arguments) for matrix in tensor])


def packed(ids, weights):
    return ids << 16 | weights.bfloat16().view(torch.int16).int() & 0xFFFF


def routed_by(method, logits, top_k, bias=0, groups=1, kept_groups=1, scale=1, normalize=True):
    """Ids and weights, for logits with no ties."""
    z = logits.double()
    scores = z.sigmoid() + bias if method in (2, 7) else z
    if groups > 1:
        grouped = scores.view(len(z), groups, -1)
        rank = grouped.topk(2).values.sum(-1).argsort(descending=True).argsort()
        scores = grouped.masked_fill(rank[..., None] >= kept_groups, -torch.inf).flatten(1)
    ids = scores.topk(top_k).indices
    chosen = z.gather(1, ids)
    share = chosen.sigmoid() / chosen.sigmoid().sum(1, keepdim=True)
    weights = {0: z.softmax(1).gather(1, ids), 1: chosen.softmax(1), 2: scale * share, 4: chosen.softmax(1), 5: chosen}
    weights |= {7: scale * share} | ({6: share} if normalize else {})
    return ids.int(), weights.get(method, chosen.sigmoid()).float()


def _quantized(x, format, gain):
    """What is stored for `x * gain`, and the real values that it stands for."""
    if format is None:
        return x, None, x.double()
    stored = fi_gemm.quantize(x.float() * gain, format, global_scale=torch.ones(1) if format in SCALED else None)
    return stored.data, stored.scales, fi_gemm.dequantize(stored).double() / gain


def _through_fp8_blocks(x):
    return _quantized(x, "fp8_1x128", 1)[2]


@dataclass
class Layer:
    """A rank that holds experts 2 to 5 of 8."""

    format: str | None = None
    x_format: str | None = None
    tokens: int = 7
    activation: ActivationType = ActivationType.Swiglu
    is_biased: bool = False  # also with alpha, beta and a limit
    hidden: int = 256
    inner: int = 128
    dtype: torch.dtype = BF16
    top_k: int = 2
    first: int = 2
    local: int = 4
    experts: int = 8

    def __post_init__(self):
        def gain(format, *shape):
            return 4 + 4 * torch.rand(*shape) if format in SCALED else torch.ones(shape)

        def weight(rows, depth, gain):
            plain = torch.randn(self.local, rows, depth) * (0.5 + torch.rand(self.local, rows, 1)) / depth**0.5
            return _quantized(plain.to(self.dtype), self.format, gain[:, None, None])

        self.is_gated = self.activation != ActivationType.Relu2
        rows = self.inner * (1 + self.is_gated)
        self.x_gain, self.mid_gain = gain(self.x_format, 1), gain(self.format, 1)
        self.w1_gain, self.w2_gain = gain(self.format, self.local), gain(self.format, self.local)
        plain = torch.randn(self.tokens, self.hidden).to(self.dtype)
        self.x, self.x_scales, self.real_x = _quantized(plain, self.x_format, self.x_gain)
        self.w1, self.w1_scales, self.real_w1 = weight(rows, self.hidden, self.w1_gain)
        self.w2, self.w2_scales, self.real_w2 = weight(self.hidden, self.inner, self.w2_gain)
        self.b1, self.b2 = (self.is_biased * torch.randn(self.local, n).to(self.dtype) for n in (rows, self.hidden))
        self.alpha, self.beta, self.limit = 1 + torch.rand(3, self.local)
        self.is_shaped = self.is_biased
        self.logits = torch.randn(self.tokens, self.experts)
        self.ids, self.weights = routed_by(1, self.logits, self.top_k)
        self.weights = self.weights.bfloat16().float()

    def _expert(self, e, x, is_rounded):
        y = x @ self.real_w1[e].T + self.b1[e]
        up, gate = y[:, : self.inner], y[:, self.inner :]
        if not self.is_gated:
            mid = y.clamp(min=0) ** 2
        elif self.activation in (ActivationType.Geglu, ActivationType.GegluTanh):
            mid = up * functional.gelu(gate, approximate="none" if self.activation == ActivationType.Geglu else "tanh")
        elif self.is_shaped:
            gate = gate.clamp(max=self.limit[e])
            mid = gate * (self.alpha[e] * gate).sigmoid() * (up.clamp(-self.limit[e], self.limit[e]) + self.beta[e])
        else:
            mid = up * functional.silu(gate)
        if is_rounded:
            mid = (mid * self.mid_gain).to(E4M3 if self.format == "fp8" else self.dtype).double() / self.mid_gain
            mid = _through_fp8_blocks(mid) if self.format == DEEPSEEK else mid
        y = mid @ self.real_w2[e].T + self.b2[e]
        return y.to(self.dtype).double() if is_rounded else y

    def slot_results(self, is_rounded=False, on_input=False):
        """`[tokens, top_k, hidden]`, unweighted, with zeros for experts that are not local."""
        x = _through_fp8_blocks(self.x) if self.format == DEEPSEEK and not self.x_format else self.real_x
        x = x * self.weights if on_input else x
        return sum(
            (self.ids == self.first + e)[..., None] * self._expert(e, x, is_rounded)[:, None] for e in range(self.local)
        )

    def check(self, out, on_input=False):
        weights = 1 if on_input else self.weights[..., None]
        exact, rounded = ((weights * self.slot_results(flag, on_input)).sum(1) for flag in (False, True))
        assert out.dtype is self.dtype
        assert_matches(out.cpu(), exact, rounded.to(self.dtype))

    def _in_trtllm_order(self, tensor, is_first, is_shuffled):
        if self.format == DEEPSEEK:
            return each_expert(fi_gemm.shuffle_matrix_a, tensor, 64) if is_shuffled else tensor
        if is_first and self.is_gated:
            tensor = each_expert(fi_gemm.reorder_rows_for_gated_act_gemm, tensor)
        return each_expert(fi_gemm.shuffle_matrix_a, tensor, 128)

    def trtllm(self, is_routed=False, is_shuffled=True, in_blocks=False):
        """The family's function for this format, with its arguments."""
        gate, last = 1 / (self.x_gain * self.w1_gain), 1 / (self.mid_gain * self.w2_gain)
        factors = self.mid_gain * (gate if self.is_gated else torch.ones(self.local)), gate, last
        given = dict(
            routing_bias=None, hidden_states=self.x, num_experts=self.experts, top_k=self.top_k, n_group=None,
            topk_group=None, intermediate_size=self.inner, local_expert_offset=self.first, routing_method_type=1,
            local_num_experts=self.local, routed_scaling_factor=None, activation_type=self.activation,
        )  # fmt: skip
        given |= {"topk_ids": packed(self.ids, self.weights)} if is_routed else {"routing_logits": self.logits}
        if self.x_scales is not None:
            is_fp32 = self.format == DEEPSEEK
            given["hidden_states_scale"] = self.x_scales.T.contiguous() if is_fp32 else self.x_scales.view(E4M3)
        if self.is_shaped:
            given |= dict(gemm1_alpha=self.alpha, gemm1_beta=self.beta / gate, gemm1_clamp_limit=self.limit / gate)
        products = ("gemm1", self.w1, self.w1_scales, self.b1, gate), ("gemm2", self.w2, self.w2_scales, self.b2, last)
        for name, data, scales, bias, unit in products:
            arrange = partial(self._in_trtllm_order, is_first=name == "gemm1", is_shuffled=is_shuffled)
            raw = arrange(data.view(torch.uint8))
            raw = each_expert(fi_gemm.convert_to_block_layout, raw, 128) if in_blocks else raw
            given[f"{name}_weights"] = raw.view(data.dtype)
            if scales is not None:
                if self.format != DEEPSEEK:
                    scales = each_expert(fi_gemm.block_scale_interleave, arrange(scales)).view(E4M3)
                given[f"{name}_weights_scale"] = scales
            if self.is_biased:
                given[f"{name}_bias"] = arrange((bias / unit[:, None])[..., None])[..., 0]

        layout = dict(use_shuffled_weight=is_shuffled, weight_layout=2 * in_blocks)
        if self.format is None:
            kind, given = "bf16", {name: x for name, x in given.items() if name != "routing_bias" or not is_routed}
            given |= layout
        elif self.format == "fp8":
            names = "output1_scales_scalar", "output1_scales_gate_scalar", "output2_scales_scalar"
            kind = "fp8_per_tensor_scale"
            given |= dict(zip(names, factors, strict=True), use_routing_scales_on_input=False)
        elif self.format in (DEEPSEEK, "mxfp8"):
            kind = "fp8_block_scale"
            given = (
                {"hidden_states_scale": None, "fp8_quantization_type": 1 + (self.format == "mxfp8")} | given | layout
            )
        else:
            names = "output1_scale_scalar", "output1_scale_gate_scalar", "output2_scale_scalar"
            kind = "fp4_block_scale"
            given |= dict(zip(names, factors, strict=True)) if {self.format, self.x_format} & {"nvfp4"} else {}
        return partial(getattr(fi_moe, f"trtllm_{kind}{'_routed' * is_routed}_moe"), **given)

    def _pre_routed(self):
        return dict(token_selected_experts=self.ids, token_final_scales=self.weights, activation_type=self.activation)

    def cutlass(self):
        """For a layer whose `first` is a multiple of `local`."""
        w1, w2, scales = self.w1, self.w2, None
        if self.format == "fp8":
            last = 1 / (self.mid_gain * self.w2_gain)
            scales = [1 / (self.x_gain * self.w1_gain), self.mid_gain[0], last, 1 / self.x_gain[0]]
        elif self.format:
            scales = [self.w1_scales, self.w2_scales]
        if self.format == "mxfp4":
            w1, w2 = map(fi_moe.interleave_moe_weights_for_sm90_mixed_gemm, (w1, w2))
            scales = [fi_moe.interleave_moe_scales_for_sm90_mixed_gemm(x).view(torch.int32) for x in scales]
        given = dict(fc1_expert_biases=self.b1, fc2_expert_biases=self.b2) if self.is_biased else {}
        given |= dict(swiglu_alpha=self.alpha, swiglu_beta=self.beta, swiglu_limit=self.limit) if self.is_shaped else {}
        return partial(
            fi_moe.cutlass_fused_moe, input=self.x, fc1_expert_weights=w1, fc2_expert_weights=w2, quant_scales=scales,
            output_dtype=self.dtype, ep_size=self.experts // self.local, ep_rank=self.first // self.local,
            use_deepseek_fp8_block_scale=self.format == DEEPSEEK, use_w4_group_scaling=self.format == "mxfp4",
            **self._pre_routed(), **given,
        )  # fmt: skip

    def cute_dsl(self):
        w1 = self.w1
        if self.is_gated:
            w1 = torch.stack([half.unflatten(1, (-1, 32)) for half in w1.chunk(2, 1)], 2).flatten(1, 3)
        return partial(
            fi_moe.cute_dsl_fused_moe_bf16, x=self.x, w1_weight=w1, w2_weight=self.w2, num_experts=self.experts,
            top_k=self.top_k, num_local_experts=self.local, local_expert_offset=self.first, **self._pre_routed(),
        )  # fmt: skip


def run(call, device="cpu", **changes):
    return call.func(**on(device, call.keywords | changes))
