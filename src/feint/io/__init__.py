"""Storage (`feint.io`): pixels, records, safetensors, checkpoints and atomic directories."""
