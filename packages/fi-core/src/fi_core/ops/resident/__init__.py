"""Hopper's kernels for sampling, filters and top-k. A cluster reads a row once, and keeps it in shared memory."""
