"""`python -m gloam_worker`: prepares the process, then answers requests until the input ends."""

import contextlib
import gc
import logging
import os
import signal
import sys
import warnings

from gloam_worker.protocol import serve
from gloam_worker.stdio import claim_stdout


def hide_torch() -> None:
    """Makes torch look absent. transformers imports it on sight, which costs seconds and hundreds of megabytes."""
    sys.modules["torch"] = None  # type: ignore[assignment]  # The import system's own way to block a module.


def silence_libraries() -> None:
    logging.disable()
    warnings.simplefilter("ignore")
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Its threads would not survive the forks of `pool`.


def main() -> None:
    # Ctrl-C ends the process at once and without a traceback, even inside native code or a download.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    gc.set_threshold(50_000)  # Importing transformers makes many objects, and next to no garbage.
    hide_torch()
    silence_libraries()
    with contextlib.suppress(BrokenPipeError), claim_stdout() as replies:
        serve(sys.stdin.buffer, replies)


if __name__ == "__main__":
    main()
