"""Gives gloam a text worker that has already imported transformers, which saves most of a second at each command.

This file is both ends. As a server it imports the libraries once, and forks a worker for each connection. As the
program that $GLOAM_PYTHON names, it hands the server its standard streams, folder and environment, and ends when the
worker does. The libraries read their environment variables at import, so a test that sets those, or that looks at the
worker's process, must not use it.
"""

import json
import os
import socket
import sys

STREAMS = [0, 1, 2]


def work(connection):
    """In a fork of the server, becomes the worker of the gloam at the other end."""
    from gloam_worker.__main__ import main

    _, streams, _, _ = socket.recv_fds(connection, 1, len(STREAMS))
    folder, environment = json.loads(connection.makefile().readline())
    for stream, number in zip(streams, STREAMS, strict=True):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    main()
    connection.sendall(b"done")


def serve(listener):
    import signal
    import traceback

    from gloam_worker.__main__ import hide_torch, silence_libraries

    hide_torch()
    silence_libraries()
    from transformers import AutoTokenizer  # noqa: F401
    from transformers.utils import chat_template_utils  # noqa: F401

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                try:
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    work(connection)
                except Exception:  # noqa: BLE001 - The fork must end here, and not go on as a server.
                    traceback.print_exc()
                finally:
                    os._exit(0)


def stand_in(address):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"."], STREAMS)
        folder = os.getcwd()  # noqa: PTH109 - Importing pathlib would slow each start.
        connection.sendall(json.dumps([folder, dict(os.environ)]).encode() + b"\n")
        sys.exit(0 if connection.recv(4) else 1)


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve(socket.socket(fileno=int(sys.argv[2])))
    else:
        stand_in(sys.argv[2])
