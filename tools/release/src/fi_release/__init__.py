"""Bumps, checks, builds and tags one package."""
