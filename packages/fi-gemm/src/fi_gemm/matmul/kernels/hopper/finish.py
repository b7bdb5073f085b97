"""From sums to results: factors, bias and the activation.

A *patch* is 8 tokens by 16 rows of the weight. A thread holds four of its sums: two in each eight of those rows.
"""

import math
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, cute

from fi_gemm.matmul.kernels.hopper.widen import NVFP4_SHORTFALL


class Terms(NamedTuple):
    """The tensors that shape results, or a tile's values from them. Each may be None."""

    x_factor: Any
    w_factor: Any
    bias: Any
    alpha: Any
    beta: Any
    limit: Any
    gate_factor: Any
    out_factor: Any


def _broadcast(tensor, *indices):
    if tensor is None:
        return None
    return tensor[tuple(cutlass.min(index, size - 1) for index, size in zip(indices, tensor.shape, strict=True))]


def _times(x, factor):
    return x if factor is None else x * factor


def _plus(x, term):
    return x if term is None else x + term


def _bound(which, x, limit):
    """`min` or `max`, keeping NaN."""
    instruction = f"{which}.NaN.f32 {{$w0}}, {{$r0}}, {{$r1}};"
    return cute.arch.inline_ptx(instruction, write_only_types=[Float32], read_only_args=[x, Float32(limit)])


def _activate(name, x, alpha):
    if name == "relu2":
        positive = _bound("max", x, 0)
        return positive * positive
    if name == "gelu":
        return 0.5 * x * (1.0 + cute.math.erf(x * math.sqrt(0.5)))
    logit = _times(x, alpha) if name == "silu" else math.sqrt(8 / math.pi) * x * (1.0 + 0.044715 * x * x)
    return x * cute.arch.rcp_approx(1.0 + cute.math.exp2(logit * -math.log2(math.e), fastmath=True))


class Finish:
    def __init__(self, config, tiles, terms):
        self.config, self.tiles, self.terms = config, tiles, terms
        self.is_swapped, self.lane = bool(config.tiling.is_swapped), cute.arch.lane_idx()
        self.patches = (config.tiling.tokens if self.is_swapped else config.tiling.features) // 8  # in a warp's pass

    def corner(self, patch, tall):
        """The first token and weight row of one of the patches of a warp whose rows start at `tall`."""
        return (8 * patch, tall) if self.is_swapped else (tall + 8 * (patch & 1), 16 * (patch >> 1))

    def sums(self, total, patch):
        first, step = (4 * patch, 2) if self.is_swapped else (8 * (patch >> 1) + 2 * (patch & 1), 4)
        return [total[first + step * eight + pair] for eight in (0, 1) for pair in (0, 1)]

    def places(self, token, row):
        """Of the thread's four sums in the patch at that corner."""
        pairs = [(self.lane >> 2, 2 * (self.lane & 3) + pair) for pair in (0, 1)]
        pairs = [pair[::-1] if self.is_swapped else pair for pair in pairs]
        return [(token + down, row + eight + across) for eight in (0, 8) for down, across in pairs]

    def load_for_tile(self, tile):
        """All values but `w_factor` and `bias`."""
        common = Float32(NVFP4_SHORTFALL if self.config.w_format == "nvfp4" else 1)
        if self.tiles.tile_list is not None:
            common = Float32(cutlass.select_(tile.weight < 0, Float32(math.nan), common))
        shaping = (_broadcast(tensor, cutlass.max(tile.weight, 0)) for tensor in self.terms[3:])
        return Terms(_times(common, _broadcast(self.terms.x_factor, tile.group)), None, None, *shaping)

    def load_for_rows(self, values, tile, first_row):
        """Adds those two, for each of the thread's sums in the patches at that weight row."""
        weight, bias = cutlass.max(tile.weight, 0), self.terms.bias
        rows = [self.tiles.order.weight_row(tile, row) for _, row in self.places(0, first_row)]
        factors = tuple(_times(values.x_factor, _broadcast(self.terms.w_factor, weight, row)) for row in rows)
        biases = tuple(None if bias is None else Float32(bias[(weight, row)[-len(bias.shape) :]]) for row in rows)
        return values._replace(w_factor=factors, bias=biases)

    def results(self, sums, values):
        """Four, or two if the activation is gated."""
        y = [_plus(x * factor, bias) for x, factor, bias in zip(sums, values.w_factor, values.bias, strict=True)]
        if self.config.pairing:
            gates, ups = (y[:2], y[2:]) if self.config.pairing == "gate_first" else (y[2:], y[:2])
            y = [self.gate(gate, values) * self.up(up, values) for gate, up in zip(gates, ups, strict=True)]
        elif self.config.activation:
            y = [self.gate(x, values) for x in y]
        return [_times(x, values.out_factor) for x in y]

    def gate(self, x, values):
        x = x if values.limit is None else _bound("min", x, values.limit)
        return _activate(self.config.activation, _times(x, values.gate_factor), values.alpha)

    def up(self, x, values):
        x = x if values.limit is None else _bound("max", _bound("min", x, values.limit), -values.limit)
        return _plus(x, values.beta)
