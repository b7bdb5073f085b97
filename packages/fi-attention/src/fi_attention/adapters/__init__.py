"""FlashInfer's attention signatures, translated to `attention` and `Batch`."""
