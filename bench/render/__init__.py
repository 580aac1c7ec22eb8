"""Turns stored measurements into tables and plots. Needs no device and no PyTorch."""
