"""Takes the measurements. Needs PyTorch and an installed Regard."""
