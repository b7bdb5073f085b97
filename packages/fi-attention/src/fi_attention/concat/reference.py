import torch


def concat_keys(k_nope: torch.Tensor, k_rope: torch.Tensor) -> torch.Tensor:
    return torch.cat([k_nope, k_rope.expand(-1, k_nope.shape[1], -1)], 2)
