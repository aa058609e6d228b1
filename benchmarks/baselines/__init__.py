"""Other libraries and plain PyTorch loops, at their best settings."""
