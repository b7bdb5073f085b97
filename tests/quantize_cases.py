"""Inputs that try a quantiser's rounding, and a comparison of bits."""

import torch

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
E2M1_SIZES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
BYTES = torch.arange(256, dtype=torch.uint8)
ROUNDINGS = [
    ("fp8", E4M3),
    ("fp8", E5M2),
    ("fp8_1x128", E4M3),
    ("fp8_128x128", E5M2),
    ("mxfp8", E4M3),
    ("mxfp4", E4M3),
    ("nvfp4", E4M3),
]


def assert_same_bits(actual, expected):
    """Zeros must agree in sign. NaN is NaN, whatever its bits."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    actual, expected = (x.cpu().double().nan_to_num(0.1, torch.inf, -torch.inf) for x in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert torch.equal(actual.signbit(), expected.signbit())


def finite_sizes(dtype):
    sizes = BYTES[:128].view(dtype).float()
    return sizes[sizes.isfinite()]


def around(values):
    return torch.cat([values, values.nextafter(values * 2), values.nextafter(values * 0)], -1)


def codes_and_ties(sizes):
    """Every code, and every tie with its two neighbours in fp32."""
    return torch.cat([sizes, around((sizes[1:] + sizes[:-1]) / 2)])


def hard_rows(format, dtype, global_scale=1.0):
    """fp32 blocks that start with their largest value, and go on with codes and ties times that block's scale.

    The scales range from under the least that the format holds to over the largest, with its own ties among them.
    """
    sizes = E2M1_SIZES if format.endswith("fp4") else finite_sizes(dtype)
    if format == "fp8":
        scales = torch.tensor([1.0, 2.0, 2.0**100])
    elif format == "nvfp4":
        scales = torch.cat([codes_and_ties(finite_sizes(E4M3)), torch.tensor([470.0, 1e6, 1e-8, 5e37])])
    elif format.startswith("mx"):
        scales = around(2.0 ** torch.tensor([-149.0, -135, -128, -127, -126, -20, 0, 1, 60, 119, 125]))
    else:
        scales = torch.tensor([0, 2.0**-149, 1e-42, 3e-39, 1e-33, 2.0**-64, 1, 1.5, 0.3, 1.9999999, 7.7e10, 5e33])
    block = {"nvfp4": 16, "mxfp4": 32, "mxfp8": 32}.get(format, 128)
    units = codes_and_ties(sizes)
    units = torch.cat([units, -units])
    units = torch.nn.functional.pad(units, (0, -len(units) % (block - 1))).view(-1, block - 1)
    units = torch.cat([sizes[-1].expand(len(units), 1), units], 1).flatten()
    rows = (scales[:, None] * units / global_scale).nan_to_num()
    if format == "fp8_128x128":  # a block for each scale
        return torch.nn.functional.pad(rows.view(len(rows), -1, 128).transpose(0, 1).flatten(1), (0, 0, 0, 3))
    return rows


def global_scale_for(format, value=37.3, device="cpu"):
    return torch.tensor([value], device=device) if format in ("fp8", "nvfp4") else None
