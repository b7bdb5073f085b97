import torch
from torch import Tensor

from fi_attention.kv_cache.reference import require


def gated_delta_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,  # noqa: N803
    dt_bias: Tensor,
    slots: Tensor | None,
    write_slots: Tensor | None,
    history: Tensor | None,
    scale: float,
    key_first: bool,
    normalize: bool,
    update: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    read = torch.arange(len(q), device=q.device) if slots is None else slots
    written = read if write_slots is None else write_slots
    live = (read >= 0).nonzero()[:, 0]
    for name, given in (("slots", slots), ("write_slots", write_slots)):
        if given is not None:
            require(name, given[live], given[live] < len(state), f"a negative number or one of {len(state)} slots")

    def turned(matrices: Tensor) -> Tensor:
        return matrices.mT if key_first else matrices

    def save(places: Tensor, matrices: Tensor) -> None:
        state[places[places >= 0]] = turned(matrices[places >= 0]).to(state.dtype)

    queries, keys = (x[live].float().repeat_interleave(v.shape[2] // q.shape[2], 2) for x in (q, k))
    if normalize:
        queries, keys = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (queries, keys))
    alpha = torch.exp(-A_log.float().exp() * torch.nn.functional.softplus(a[live].float() + dt_bias.float()))
    beta, values = b[live].float().sigmoid(), v[live].float()

    out, current = torch.zeros_like(v), turned(state[read[live]]).float()
    for token in range(q.shape[1]):
        key, current = keys[:, token, :, None], alpha[:, token, :, None, None] * current
        change = beta[:, token, :, None] * (values[:, token] - (current * key).sum(-1))
        current = current + change[..., None] * key
        out[live, token] = (scale * (current * queries[:, token, :, None]).sum(-1)).to(out.dtype)
        if history is not None:
            history[live, token] = turned(current).to(history.dtype)
        if written.ndim == 2:
            save(written[live, token], current)
        elif update and token == q.shape[1] - 1:
            save(written[live], current)
    return out, state, history
