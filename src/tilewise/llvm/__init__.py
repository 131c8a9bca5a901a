"""From `ir` functions to machine code. This is the only package that imports llvmlite."""
