"""Device code that every family's kernels may import."""
