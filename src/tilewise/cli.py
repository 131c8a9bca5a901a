"""The `tilewise` command: read the arguments, run one subcommand, and return its exit status."""

import argparse
import io
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from tilewise.demo import DEFAULT_POINTS, run_demo
from tilewise.errors import Error
from tilewise.options import resolve
from tilewise.runtime import disk
from tilewise.units import format_bytes
from tilewise.version import VERSION


def main(argv: Sequence[str] | None = None) -> int:
    # A plan may hold characters that a legacy code page or an ASCII pipe lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace", line_buffering=True)

    parser = _make_parser()
    arguments = parser.parse_args(argv)
    if arguments.command is None:
        parser.print_help()
        return 0
    try:
        resolve({})
        cache = disk.configured()
    except ValueError as bad_environment:
        parser.exit(2, f"tilewise: {bad_environment}\n")

    try:
        if arguments.command == "cache":
            return _manage_cache(cache, arguments.action)
        if arguments.command == "stubgen":
            return _stubgen(parser, arguments)
        return 0 if run_demo(arguments.points) else 1
    except (Error, MemoryError) as error:
        print(f"tilewise: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has left, as `head` does. Python flushes once more at exit, and that must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _manage_cache(cache: disk.DiskCache, action: str) -> int:
    try:
        cache.check_private()
        entries = cache.entries()
        if action == "clear":
            cache.clear()
    except FileNotFoundError:
        entries = []
    except OSError as error:
        print(f"tilewise: the cache cannot be used: {error}", file=sys.stderr)
        return 1
    size = format_bytes(sum(entry.disk_bytes for entry in entries))
    if action == "clear":
        print(f"Removed {len(entries)} {'entry' if len(entries) == 1 else 'entries'} ({size}) from {cache.directory}")
    else:
        limit = format_bytes(cache.limit_bytes) if cache.limit_bytes else "0 (the cache is off)"
        print(f"directory  {cache.directory}\nentries    {len(entries)}\nsize       {size}\nlimit      {limit}")
    return 0


def _stubgen(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    from tilewise.export.bindings.stubgen import stubgen

    if (arguments.lang is None) != (arguments.out is None):
        parser.exit(2, "tilewise stubgen: --lang and --out go together.\n")
    if arguments.lang is None and arguments.coverage_out is None:
        parser.exit(2, "tilewise stubgen: there is nothing to write. Give --lang and --out, or --coverage-out.\n")
    for path in stubgen(arguments.exports, arguments.lang, arguments.out, arguments.registry, arguments.coverage_out):
        print(path)
    return 0


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tilewise", description="Compile unchanged NumPy code to native code that runs within a memory budget."
    )
    parser.add_argument("--version", action="version", version=f"tilewise {VERSION}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    summary = "run an all-pairs sum that is too large for NumPy within 64 MB, and check it"
    demo = commands.add_parser("demo", help=summary, description=summary)
    demo.add_argument(
        "--points",
        type=_count,
        default=DEFAULT_POINTS,
        metavar="N",
        help=f"the number of points in each set (default: {DEFAULT_POINTS:,})",
    )
    summary = "show or empty the disk cache of compiled programs"
    commands.add_parser("cache", help=summary, description=summary).add_argument("action", choices=["info", "clear"])

    summary = "write bindings to exported functions, and report which native layouts are proven"
    stubgen = commands.add_parser("stubgen", help=summary, description=summary)
    stubgen.add_argument("exports", nargs="*", type=Path, metavar="EXPORT_DIR", help="written by Executable.export")
    stubgen.add_argument("--lang", choices=["c", "python", "rust"], help="the language of the bindings")
    stubgen.add_argument("--out", type=Path, metavar="DIR", help="for the bindings, and copies of the libraries")
    stubgen.add_argument(
        "--registry",
        choices=["tilewise", "tvm-ffi"],
        default="tilewise",
        help="whose types to take, beside the records of the exports (default: tilewise)",
    )
    stubgen.add_argument("--coverage-out", type=Path, metavar="FILE", help="for the verdict on each type, as JSON")
    return parser


def _count(text: str) -> int:
    # "20.000" is refused: it is twenty to some people and twenty thousand to others.
    if not re.fullmatch(r"[1-9]\d{0,11}|[1-9]\d{0,2}([,_]\d{3}){1,3}|[1-9]\d{0,2}[eE]\d", text.strip()):
        raise argparse.ArgumentTypeError(f"expected a positive whole number such as 20000, not {text!r}")
    return int(float(text.replace(",", "")))
