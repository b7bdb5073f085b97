"""Small questions that engines ask before they choose a path."""

import torch


def get_compute_capability(device: torch.device | str | int) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def get_device_sm_count(device: torch.device | str | int) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def device_support_pdl(device: torch.device) -> bool:
    return device.type == "cuda" and get_compute_capability(device) >= (9, 0)


def is_fa3_prefill_head_dim_supported(head_dim_qk: int, head_dim_vo: int) -> bool:
    return (head_dim_qk, head_dim_vo) in ((64, 64), (128, 128), (256, 256), (192, 128))


def get_trtllm_gen_multi_ctas_kv_counter_bytes(batch_size: int, num_qo_heads: int, sm_count: int) -> int:
    """The size of a buffer that our calls accept and do not use."""
    return 32 * -(-max(batch_size * num_qo_heads, sm_count) // 8)


def next_positive_power_of_2(x: int) -> int:
    return 1 << max(x - 1, 0).bit_length()
