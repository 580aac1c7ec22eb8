"""Measures the figures in the docs, and renders their tables and plots. See docs/performance.md."""
