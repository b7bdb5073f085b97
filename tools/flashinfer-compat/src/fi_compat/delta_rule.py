"""An inner entry point of FlashInfer's, without which SGLang turns off all of its gated delta rule."""

from typing import Any

from torch import Tensor

import fi_attention
from fi_core import public


@public
def gated_delta_rule_mtp(
    A_log: Tensor,  # noqa: N803
    a: Tensor,
    dt_bias: Tensor,
    softplus_beta: float = 1.0,
    softplus_threshold: float = 20.0,
    *,
    initial_state_source: Tensor,
    use_qk_l2norm_in_kernel: bool = True,
    disable_state_update: bool = False,
    **options: Any,
) -> Tensor:
    """The public function of this name, except that it updates the pool by default and returns only the output."""
    if (softplus := (softplus_beta, softplus_threshold)) != (1.0, 20.0):
        raise NotImplementedError(f"softplus_beta and softplus_threshold are {softplus}, but must be 1 and 20")
    return fi_attention.gated_delta_rule_mtp(
        A_log=A_log,
        a=a,
        dt_bias=dt_bias,
        initial_state=initial_state_source,
        use_qk_l2norm=use_qk_l2norm_in_kernel,
        disable_state_update=disable_state_update,
        **options,
    )[0]
