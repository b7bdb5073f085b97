"""Checks an engine's source against the module `flashinfer`, without importing the engine."""
