"""Manifold regularized multi-task learning: fit many small, related tasks together."""

import argparse
import atexit
import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from .. import __version__
from .messages import describe_error, print_message

# Each is a module of this package with `add_arguments` and `run`. Its docstring is its help text.
COMMANDS = ("demo", "fit", "predict", "attach", "compare", "verify", "reproduce")
EXIT_INTERRUPTED = 130  # As a shell reports SIGINT.
EXIT_BROKEN_PIPE = 141  # As a shell reports SIGPIPE.


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. An error is one line on standard error and status 2."""
    if argv is None and sys.argv[1:2] == ["predict"]:
        # The process mostly imports, and searching its modules for cycles would take a third of its time.
        gc.disable()
        atexit.register(gc.freeze)
    args = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal may not encode every label.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status = int(args.run(args))
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # The reader closed the pipe. Redirect, or the flush at exit fails too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_BROKEN_PIPE
    except KeyboardInterrupt:
        print_message("error", "interrupted")
        return EXIT_INTERRUPTED
    except Exception as error:  # A traceback would exit with 1, which means a failed certificate.
        print_message("error", describe_error(error))
        return 2


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        print_message("error", f"{message}; see {self.prog} --help")
        self.exit(2)


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of all commands, without importing any heavy library."""
    parser = _Parser(prog="mrmtl", description=__doc__)
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = import_module(f".{name}", __name__)
        description = module.__doc__ or ""
        command = commands.add_parser(name, help=description.partition("\n")[0], description=description)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print_message("warning", str(message))
