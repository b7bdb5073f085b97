"""FlashInfer's attention functions that need no plan. Each translates its arguments into one call of `attention`."""
