"""FlashInfer's matrix products, as calls of `linear` and `grouped_linear`."""
