"""CPU kernels and memory settings."""
