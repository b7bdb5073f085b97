"""Example calls of this package's operators, for `fi-core check` and `fi-core build`."""

from fi_core.examples import Example
from fi_gemm.adapters.products import examples as products
from fi_gemm.matmul import examples as matmul
from fi_gemm.quantize import examples as quantizers

EXAMPLES: dict[str, Example] = {**quantizers.EXAMPLES, **matmul.EXAMPLES, **products.EXAMPLES}
