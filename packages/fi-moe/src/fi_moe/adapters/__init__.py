"""FlashInfer's names and signatures. They only translate arguments."""
