"""Turns FP4 and FP8 weights in shared memory into wgmma's 16-bit register operand, exactly, 64 columns at a time.

Of every 8 columns a thread holds a pair, in two rows that are 8 apart. An FP4 code's three bits of magnitude, put at
the bottom of a 16-bit float's exponent and the top of its fraction, make a tiny multiple of its value. The product
with the block's scale undoes most of that.
"""

import functools

import cutlass
from cutlass import Int32, Uint32, cute

from fi_core.kernels.cute_parts import PTX_TYPES, ROW_BYTES, compute, load_matrices

_BOTH = 0x10001  # times a half gives a word with it in both halves
_SIGNS = -0x7FFF8000
_FP16_ZERO_CODE = 127 - 15 - 14  # less both formats' biases, and the 2^-14 of a widened FP4 code
NVFP4_SHORTFALL = 2.0**7  # what a 16-bit scale has no room to undo


def _power_of_two(exponent):
    """In both halves of a bf16 pair."""
    return (127 + exponent << 7) * _BOTH


def _ptx(text, *operands):
    return cute.arch.inline_ptx(f"{{ {text} }}", write_only_types=[Int32], read_only_args=[Int32(x) for x in operands])


def _in_register(word):
    """Instructions on pairs take no constants."""
    return compute("mov.b32", word)


def _shift(word, distance):
    return word << distance if distance >= 0 else Int32(Uint32(word) >> -distance)


class Widen:
    def __init__(self, config, dtype, buffer, warp):
        self.config, self.dtype, self.buffer, self.is_packed = config, dtype, buffer, config.w_order == "packed"
        self.is_fp4, self.is_bf16 = config.byte_holds == 2, dtype is cutlass.BFloat16
        self.lowest_bit = 6 if self.is_bf16 else 9
        lane = cute.arch.lane_idx()
        self.row = 16 * warp + (lane >> 2)
        if self.is_packed:
            row, byte = 16 * warp + (lane & 15), lane & 16
        else:
            row, byte = self.row, (lane & 3) * (2 // config.byte_holds)
        self.start = Int32(buffer.boxes.iterator.toint()) + ROW_BYTES * row + (byte ^ 16 * (row & 7))

    def address(self, step, column):
        box, byte = divmod(column // self.config.byte_holds, ROW_BYTES)
        start = self.start + self.buffer.box(step, 0) * self.config.tiling.features * ROW_BYTES
        return (start ^ byte & -16) + (box * self.config.tiling.features * ROW_BYTES + byte % 16)

    def from_fp8(self, dtype, pair):
        """`pair` has two values in its low half."""
        text = f".reg .b16 a, b; .reg .b32 h; cvt.u16.u32 a, {{$r0}}; cvt.rn.f16x2.{PTX_TYPES[dtype]}x2 h, a; "
        if not self.is_bf16:
            return _ptx(text + "mov.b32 {$w0}, h;", pair)
        text += ".reg .f32 c, d; mov.b32 {a, b}, h; cvt.f32.f16 c, a; cvt.f32.f16 d, b; cvt.rn.bf16x2.f32 {$w0}, d, c;"
        return _ptx(text, pair)

    def from_fp4(self, with_magnitudes, with_signs):
        return with_magnitudes & (7 << self.lowest_bit) * _BOTH | with_signs & _SIGNS

    def from_packed(self, word, index):
        """The codes at `index` and `index + 4`."""
        if not self.is_bf16:
            return self.from_fp4(_shift(word, self.lowest_bit - 4 * index), word << 12 - 4 * index)
        # bf16 leaves room between the two places, so one product puts a copy of each code at both.
        odd = 4 * (index & 1)
        copies = (_shift(word, -8 * (index >> 1)) & (15 << odd) * _BOTH) * (0x1040 >> odd)
        return copies & (_SIGNS | 0x1C0 * _BOTH)

    def load_pairs(self, step, first, words):
        """By eights of columns, then by row."""
        if words:
            return [self.from_packed(words[eight // 4 * 2 + row], eight % 4) for eight in range(8) for row in (0, 1)]
        pairs, load = [], f"ld.shared.u{16 // self.config.byte_holds} {{$w0}}, [{{$r0}}];"
        for column in range(first, first + 64, 8):
            for row in (0, 8):
                raw = _ptx(load, self.address(step, column) + row * ROW_BYTES)
                if self.is_fp4:
                    pairs.append(self.from_fp4(raw * (0x1001 << self.lowest_bit), raw * (0x1001 << 12)))
                else:
                    pairs.append(self.from_fp8(self.buffer.boxes.element_type, raw))
        return pairs

    def times(self, pair, factors):
        return compute(f"mul.rn.{PTX_TYPES[self.dtype]}x2", pair, _in_register(factors))

    def multipliers(self, word, half):
        """Two of a word's four scales, as a 16-bit pair."""
        if self.config.w_format == "nvfp4":
            scales = self.from_fp8(cutlass.Float8E4M3FN, _shift(word, -16 * half))
            return self.times(scales, _power_of_two(119) if self.is_bf16 else 0x5800 * _BOTH)  # 2^7 in fp16
        codes = compute("prmt.b32", word, 0, 0x4342 if half else 0x4140)
        if not self.is_bf16:  # `prepare` has seen that all lower codes scale only zeros
            return compute("max.u16x2", codes, _in_register(_FP16_ZERO_CODE * _BOTH)) - _FP16_ZERO_CODE * _BOTH << 10
        scales = codes << 7
        if self.is_packed:
            return scales + 126 * 128 * _BOTH
        scales = compute("max.u16x2", scales, _in_register(0x40 * _BOTH))  # code 0 is a subnormal
        return compute("fma.rn.bf16x2", scales, _in_register(0), scales)  # code 255 is NaN, not infinity

    def scaled(self, pairs, words, first):
        multipliers = functools.cache(lambda row, two: self.multipliers(words[row][two // 2], two % 2))
        for index, pair in enumerate(pairs):
            row, scale = index % 2, (first + index // 2 * 8) // self.config.block_size
            if self.config.w_format == "mxfp4" and not self.is_packed:
                pair = self.times(pair, _power_of_two(126))  # only `prepare` ensures that the scale has room for this
            half = "ab"[scale % 2]
            text = f".reg .b16 a, b; mov.b32 {{a, b}}, {{$r0}}; mov.b32 {{$w0}}, {{{half}, {half}}};"
            yield self.times(pair, _ptx(text, multipliers(row, scale // 2)))

    def fragments(self, step, depth):
        """Yields those of a stage. What takes few registers is loaded at once, since no load may pass a wait."""
        starts, scales = range(0, depth, 64), self.buffer.scales if self.config.block_size < 128 else None
        packed = [self.is_packed and load_matrices(self.address(step, first)) for first in starts]
        if scales is not None:
            stage = self.buffer.ring.stage(step)
            scales = [[scales[self.row + row, word, stage] for word in range(scales.shape[1])] for row in (0, 8)]
        for first, words in zip(starts, packed, strict=True):
            pairs = self.load_pairs(step, first, words)
            fragment = cute.make_rmem_tensor(((2, 2, 2), 1, 4), self.dtype)
            words = cute.make_tensor(cute.recast_ptr(fragment.iterator, dtype=Int32), cute.make_layout(16))
            for index, pair in enumerate(self.scaled(pairs, scales, first) if scales else pairs):
                words[index] = pair
            yield fragment
