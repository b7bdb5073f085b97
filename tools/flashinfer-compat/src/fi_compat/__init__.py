"""What stands behind the module `flashinfer`."""

__version__ = "0.7.8.post1+fi.0.1.0"
