import torch


def rope(
    query: torch.Tensor,
    key: torch.Tensor,
    positions: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    head_size: int,
    is_neox: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    limit, rotary_size = cos_sin_cache.shape
    if len(outside := positions[(positions < 0) | (positions >= limit)]):
        raise ValueError(f"positions holds {int(outside[0])}, but needs one of the {limit} rows of cos_sin_cache")
    cos, sin = cos_sin_cache[positions, None].float().chunk(2, -1)
    half = rotary_size // 2
    first = slice(0, half) if is_neox else slice(0, rotary_size, 2)
    second = slice(half, rotary_size) if is_neox else slice(1, rotary_size, 2)

    def rotate(tensor: torch.Tensor) -> torch.Tensor:
        heads = torch.unflatten(tensor.flatten(1), 1, (-1, head_size)).to(torch.float32, copy=True)
        x, y = heads[..., first], heads[..., second]
        heads[..., first], heads[..., second] = x * cos - y * sin, y * cos + x * sin
        return heads.reshape(tensor.shape).to(tensor.dtype)

    return rotate(query), rotate(key)
