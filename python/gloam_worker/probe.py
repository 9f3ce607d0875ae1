"""Asks a server for the log-probabilities that `verify --server` compares: see src/tasks/server_check.cpp."""

import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from gloam_worker import replies, servers
from gloam_worker.errors import WorkerError
from gloam_worker.replies import Replies


@dataclass(frozen=True)
class Probe:
    url: str
    timeout: float
    served_adapter: str | None
    adapter: str | None = None  # Its folder.
    sequences: Sequence[list[int]] = ()  # To score.
    prompts: Sequence[list[int]] = ()  # To continue.
    new_tokens: int = 0

    def run(self) -> Replies:
        """With no sequences it only finds out whether the server is fit, which need not wait for gloam's own model."""
        server = servers.connect(self.url, self.timeout)
        if self.served_adapter not in (None, *server.adapters):
            listed = ", ".join(server.adapters) or "none"
            raise WorkerError(f"{server.name} has no adapter named {self.served_adapter}. It has {listed}")
        found: dict[str, object] = {}
        if self.served_adapter and self.sequences:
            found["adapted"] = self._measure(server, self.served_adapter)
        elif self.adapter:
            name = f"gloam-verify-{uuid.uuid4().hex[:12]}"
            yield replies.note(f"{server.name} loads the adapter as {name}, and keeps it if this is interrupted.")
            server.load_adapter(name, self.adapter)
            try:
                found["adapted"] = self._measure(server, name)
            finally:
                yield from _unload(server, name)
        yield replies.result(server=server.name, model=server.model, base=self._measure(server, None), **found)

    def _measure(self, server: servers.Server, adapter: str | None) -> dict[str, object]:
        """For each phase: sequences, with the log-probabilities of their last tokens."""

        def score(ids: list[int]) -> dict[str, object]:
            return {"ids": ids, "logprobs": server.score(ids, adapter)}

        def continue_from(prompt: list[int]) -> dict[str, object]:
            answer = server.sample(prompt, servers.Sampling(self.new_tokens), adapter)
            return {"ids": prompt + answer.ids, "logprobs": answer.logprobs[1:]}  # The first comes from the prefill.

        # SGLang's unloading can hang behind a request, so all have ended when this returns or fails.
        with ThreadPoolExecutor(servers.REQUESTS_AT_ONCE) as threads:
            return {
                "prefill": list(threads.map(score, self.sequences)),
                "decoding": list(threads.map(continue_from, self.prompts)),
            }


def _unload(server: servers.Server, adapter: str) -> Replies:
    try:
        server.unload_adapter(adapter)
    except WorkerError as error:
        yield replies.note(f"warning: {server.name} may still have the adapter {adapter} loaded: {error}")
