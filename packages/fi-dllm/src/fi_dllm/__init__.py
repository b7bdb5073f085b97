"""Block-diffusion attention and the denoise step."""

from fi_dllm._version import __version__

__all__ = ["__version__"]
