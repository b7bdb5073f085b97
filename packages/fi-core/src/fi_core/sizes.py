"""Arithmetic for tiles and grids, on the host."""


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def next_power_of_2(size: int) -> int:
    """The least power of two that holds `size`; 1 for an empty size."""
    return 1 << max(size - 1, 0).bit_length()


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step
