"""Find the line of the user's program that is running."""

import os
import sys
from pathlib import Path
from types import FrameType

import numpy as np

_HERE = Path(__file__).parent
_NOT_THE_USERS = (
    f"{_HERE}{os.sep}",
    str(_HERE.parent / "jit.py"),
    str(_HERE.parent / "gradients.py"),
    f"{_HERE.parent / 'autodiff'}{os.sep}",
    f"{_HERE.parent / 'interop'}{os.sep}",
    f"{Path(np.__file__).parent}{os.sep}",
)


def user_line() -> tuple[str, int]:
    """The file and line of `user_frame`.

    It is a bare tuple, since one is made for every operation of every call.
    """
    frame = user_frame()
    return frame.f_code.co_filename, frame.f_lineno


def user_frame() -> FrameType:
    """The innermost frame outside the front end and NumPy."""
    frame = sys._getframe(2)  # The caller is in the front end.
    while frame.f_code.co_filename.startswith(_NOT_THE_USERS) and (caller := frame.f_back) is not None:
        frame = caller
    return frame


def calling_instruction(depth: int = 1) -> tuple[object, int]:
    """The Python instruction that is running `depth` calls above the caller. C code has none of its own."""
    frame = sys._getframe(depth + 1)
    return frame.f_code, frame.f_lasti
