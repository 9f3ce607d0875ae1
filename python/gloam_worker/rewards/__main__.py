"""`python -m gloam_worker.rewards DESCRIPTOR`: the reward process. `process.py` is the other end.

It answers each spec with whether that function is asynchronous, and each call with a reply for every function in it.
"""

import asyncio
import contextlib
import os
import sys
from multiprocessing.connection import Connection
from typing import Any

from gloam_worker.errors import WorkerError
from gloam_worker.rewards.functions import Function
from gloam_worker.stop_signals import outlive_stop_signals


def serve(worker: Connection) -> None:
    functions: dict[str, Function] = {}

    async def answer(spec: str, keywords: dict[str, Any]) -> None:
        worker.send((spec, await functions[spec].call_async(keywords)))

    async def answer_all(specs: list[str], keywords: dict[str, Any]) -> None:
        await asyncio.gather(*(answer(spec, keywords) for spec in specs))

    # One loop for all steps, since an HTTP client that a function keeps is bound to the first. It runs only within
    # calls, so a plain function may start a loop of its own.
    loop = asyncio.new_event_loop()
    while True:
        match worker.recv():
            case str(spec):
                try:
                    functions[spec] = Function(spec)
                    worker.send(functions[spec].is_async)
                except WorkerError as error:
                    worker.send(error)
            case ([spec], keywords):
                worker.send((spec, functions[spec].call(keywords, loop.run_until_complete)))
            case (specs, keywords):
                loop.run_until_complete(answer_all(specs, keywords))


def main() -> None:
    outlive_stop_signals()  # A scheduler may signal every process of a job.
    worker = Connection(int(sys.argv[1]))
    # The worker learns of this process's death when the connection closes, so no other process may keep it open.
    os.set_inheritable(worker.fileno(), False)
    os.register_at_fork(after_in_child=worker.close)
    with contextlib.suppress(EOFError, ConnectionError):
        serve(worker)


if __name__ == "__main__":
    main()
