"""FlashInfer's numbers for activations, layouts and kinds of FP8."""

import enum


class ActivationType(enum.IntEnum):
    """FlashInfer's numbers for the experts' activation. Not all are served."""

    Gelu = 0
    Relu = 1
    Silu = 2
    Swiglu = 3
    Geglu = 4
    SwigluBias = 5
    Relu2 = 6
    SwigluStep = 7
    GegluTanh = 8
    Identity = 9
    Situ = 10
    InvalidType = 11
    ClampedRelu2 = 12
    PowLU = 13


class WeightLayout(enum.IntEnum):
    """FlashInfer's numbers for how the experts' weights lie in memory."""

    MajorK = 0
    MajorMn = 1
    BlockMajorK = 2


class Fp8QuantizationType(enum.IntEnum):
    """FlashInfer's numbers for the kinds of FP8 scales."""

    NoneFp8 = 0
    DeepSeekFp8 = 1
    MxFp8 = 2
