"""Keeps libraries away from the streams on which the C++ side talks to this process."""

import os
import sys
from typing import BinaryIO


def claim_stdout() -> BinaryIO:
    """The real stdout, for replies alone. What anything else prints, native code included, now goes to stderr."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return replies


def claim_stdin() -> BinaryIO:
    """The real stdin, for requests alone. Anything else that reads, child processes included, now finds it empty."""
    requests = os.fdopen(os.dup(sys.stdin.fileno()), "rb")
    empty = os.open(os.devnull, os.O_RDONLY)
    os.dup2(empty, sys.stdin.fileno())
    os.close(empty)
    return requests
