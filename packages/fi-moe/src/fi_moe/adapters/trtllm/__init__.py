"""FlashInfer's trtllm family, which reads its callers' shuffled weights in place."""
