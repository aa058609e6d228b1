"""CUDA graphs, which replace the many kernel launches of a small batch with one."""
