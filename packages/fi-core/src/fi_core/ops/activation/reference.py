import torch

from fi_core.formats import quantize_blocks


def silu_and_mul(input: torch.Tensor) -> torch.Tensor:
    gate, up = input.float().tensor_split(2, -1)
    return (torch.nn.functional.silu(gate) * up).to(input.dtype)


def gated_activation(
    input: torch.Tensor, activation: str, format: str | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Returns the result and its block scales."""
    if activation == "silu":
        x = silu_and_mul(input.float())
    else:
        gate, up = input.float().tensor_split(2, -1)
        x = torch.nn.functional.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none") * up
    return (x.to(input.dtype), None) if format is None else quantize_blocks(x, format)
