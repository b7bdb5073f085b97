"""Collectives under FlashInfer's names, on torch.distributed."""

from fi_core.comm.allreduce import allreduce_fusion
from fi_core.comm.alltoall import decode_cp_a2a_alltoall
from fi_core.comm.enums import AllReduceFusionPattern, QuantizationSFLayout
from fi_core.comm.workspace import AllReduceFusionWorkspace, create_allreduce_fusion_workspace

__all__ = [
    "AllReduceFusionPattern",
    "AllReduceFusionWorkspace",
    "QuantizationSFLayout",
    "allreduce_fusion",
    "create_allreduce_fusion_workspace",
    "decode_cp_a2a_alltoall",
]
