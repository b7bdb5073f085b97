"""A copy that reads and writes as many elements as it is told to, whatever the sizes of its tensors."""

import triton
import triton.language as tl

from fi_core.kernels.parts import at, wait_for_inputs


@triton.jit
def careless_copy(source, target, loaded, stored, block: tl.constexpr):
    wait_for_inputs()
    index = tl.arange(0, block)
    values = tl.load(at(source, (index,)), index < loaded, 0.0)
    # As in attention, a weight of 0 hides what was read too far, unless that is NaN.
    tl.store(at(target, (index,)), values + tl.sum(values * 0.0), index < stored)
