"""The block-extend names of FlashInfer's diffusion proposal, translated into calls of `attention`."""
