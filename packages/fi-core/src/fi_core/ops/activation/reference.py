import torch


def silu_and_mul(input: torch.Tensor) -> torch.Tensor:
    gate, up = input.float().tensor_split(2, -1)
    return (torch.nn.functional.silu(gate) * up).to(input.dtype)
