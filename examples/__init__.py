"""Whole programs in plain NumPy, which run under `tw.jit` as they are."""
