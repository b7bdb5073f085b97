"""Block-diffusion attention and the denoise step."""

from fi_dllm._version import __version__
from fi_dllm.denoise import Proposal, Rule, accept, denoise_step, propose

__all__ = ["Proposal", "Rule", "__version__", "accept", "denoise_step", "propose"]
