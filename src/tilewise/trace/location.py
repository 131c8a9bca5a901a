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


class _Ours(dict[str, bool]):
    """Whether a file is the front end's or NumPy's."""

    def __missing__(self, file: str) -> bool:
        self[file] = file.startswith(_NOT_THE_USERS)
        return self[file]


_is_ours = _Ours()


def user_line(depth: int = 1) -> tuple[str, int]:
    """The file and line of `user_frame`. The caller knows that the `depth` innermost frames are the front end's.

    It is a bare tuple, since one is made for every operation of every call.
    """
    frame = user_frame(depth)
    return frame.f_code.co_filename, frame.f_lineno


def user_frame(depth: int = 1) -> FrameType:
    """The innermost frame outside the front end and NumPy, from `depth` calls above the caller."""
    frame = sys._getframe(depth + 1)
    while _is_ours[frame.f_code.co_filename] and (caller := frame.f_back) is not None:
        frame = caller
    return frame


def calling_instruction(depth: int = 1) -> tuple[object, int]:
    """The Python instruction that is running `depth` calls above the caller. C code has none of its own."""
    frame = sys._getframe(depth + 1)
    return frame.f_code, frame.f_lasti
