"""Turn users' names, which may be any text, into identifiers and comments that are only that in every language."""

import re
import unicodedata
from collections.abc import Callable, Iterable

_LONGEST = 80

# A library or a header with one of these names would hide the system's own from a program that searches its directory.
_SYSTEM_FILES = """
    c m dl rt pthread util gcc gcc_s gomp gfortran quadmath system alloca assert complex ctype dlfcn endian errno fcntl
    features fenv float inttypes limits locale malloc math memory sched setjmp signal stdarg stdbool stddef stdint stdio
    stdlib string strings threads time unistd wchar wctype
"""


def identifier(text: str) -> str:
    """ASCII letters, digits and single underscores, starting with a letter.

    >>> identifier("params['größe']"), identifier("Δt"), identifier("<lambda>"), identifier("2x"), identifier("")
    ('params_grosse', 'Delta_t', 'lambda', 'n2x', 'unnamed')
    """
    spelt = "".join(map(_in_ascii, unicodedata.normalize("NFKD", text)))
    name = "_".join(re.findall(r"[A-Za-z0-9]+", spelt))[:_LONGEST].rstrip("_") or "unnamed"
    return name if name[0].isalpha() else f"n{name}"


def library_identifier(name: str) -> str:
    """What an export's files and symbols are named after."""
    stem = identifier(name)
    return f"{stem}_" if stem.lower() in _SYSTEM_FILES.split() else stem


def camel_case(text: str) -> str:
    return "".join(word[0].upper() + word[1:] for word in identifier(text).split("_"))


def comment(text: str) -> str:
    r"""One line of ASCII that cannot end a comment or a docstring, or continue it on the next line.

    >>> print(comment('a */ "b"\n\\'))
    a *<U+002F> <U+0022>b<U+0022><U+000A><U+005C>
    """
    return re.sub(r'[^ -~]|["\\]|(?<=\*)/|(?<=/)\*|(?<=\?)\?', lambda found: f"<U+{ord(found[0]):04X}>", text)


class Scope:
    """Hands out names that differ from each other and from a language's own."""

    def __init__(self, reserved: Iterable[str] = (), is_reserved: Callable[[str], object] = lambda name: False) -> None:
        self._reserved, self._is_reserved = frozenset(reserved), is_reserved
        self._taken: set[str] = set()

    def take(self, wanted: str) -> str:
        """
        >>> scope = Scope(["int"])
        >>> scope.take("int"), scope.take("x"), scope.take("x")
        ('int_', 'x', 'x_2')
        """
        name = f"{wanted}_" if wanted in self._reserved or self._is_reserved(wanted) else wanted
        number = 1
        while name in self._taken:
            number += 1
            name = f"{wanted}_{number}"
        self._taken.add(name)
        return name


def _in_ascii(character: str) -> str:
    if character.isascii():
        return character
    if unicodedata.combining(character):
        return ""
    if not character.isalnum():
        return "_"
    if character.casefold().isascii():
        return character.casefold()
    if greek := re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", unicodedata.name(character, "")):
        return f"_{greek[2].lower() if greek[1] == 'SMALL' else greek[2].title()}_"
    return f"_u{ord(character):04x}_"
