"""Explicit loops over buffers: a plan's steps and tile loops as `ir` functions, and the passes that tidy them."""
