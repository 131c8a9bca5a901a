"""Bindings to exported libraries, and mirrors of native types, in C, Python and Rust.

`model.py` holds what is to be bound, in no language. `records.py` and `tvm_registry.py` supply its types, and each
language's module writes it out. `stubgen.py` is the command.
"""
