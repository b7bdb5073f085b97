"""The private attributes of FlashInfer's wrappers that engines read and write."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fi_attention.adapters import Wrapper


def table(field: str) -> Any:
    """An attribute that is the tensor which the kernels read as this field of the batch."""

    def read(self: Wrapper) -> Tensor | None:
        return getattr(self._batch if self._buffers is None else self._buffers, field)  # type: ignore[no-any-return]

    def rebind(self: Wrapper, tensor: Tensor) -> None:
        change: dict[str, Any] = {field: tensor}
        if self._buffers is not None:
            self._buffers = self._buffers._replace(**change)
        self._batch = self._unpadded_batch = self._batch._replace(**change)

    return property(read, rebind)


class PrivateState(Wrapper):
    """Comes last among a wrapper's bases, so that the family's signatures show."""

    _backend = "fa2"  # the only one for which SGLang skips `plan`
    _plan_info: object = None
    _qo_indptr_buf = table("q_indptr")

    def __init__(self, workspace: Tensor, *args: Any, **options: Any) -> None:
        super().__init__(workspace, *args, **options)
        self._float_workspace_buffer = workspace

    # Engines share these between wrappers, and hand them back to `_cached_module.plan`. No kernel reads them.
    @cached_property
    def _int_workspace_buffer(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device=self.device)

    @cached_property
    def _pin_memory_int_workspace_buffer(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
