"""Example calls of this package's operators, for `fi-core check` and `fi-core build`."""

from fi_core.examples import Example
from fi_dllm.adapters import examples as block_attention
from fi_dllm.denoise import examples as denoise

EXAMPLES: dict[str, Example] = {**block_attention.EXAMPLES, **denoise.EXAMPLES}
