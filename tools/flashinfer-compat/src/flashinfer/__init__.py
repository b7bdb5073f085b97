"""Not FlashInfer: its names, served by the fi-* packages. `fi_compat.table` lists them."""

from fi_compat import __version__ as __version__
from fi_compat.modules import install as _install

_install(__name__)
