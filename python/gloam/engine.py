"""A model on its ranks, driven call by call: src/tasks/remote_engine.h is the other end."""

import operator
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

import torch
from torch import Tensor

from gloam.errors import Error
from gloam.program import Program, as_flags

Rows: TypeAlias = Iterable[Mapping[str, Any]]
Sample: TypeAlias = dict[str, list[Any]]
Folder: TypeAlias = str | os.PathLike[str]

_NO_LOSS = -100


@dataclass(frozen=True)
class Answer:
    prompt_ids: list[int]
    ids: list[int]  # With the token that stopped it, since a policy is trained on that too.
    logprobs: Tensor  # One for each of `ids`, at the temperature, and before top-k and top-p.
    text: str | None  # Without that token. None if the model has no tokenizer.
    message: dict[str, Any] | None  # After a conversation: the text as a turn, with its reasoning and tool calls.
    finish_reason: Literal["stop", "length"]

    @property
    def row(self) -> Sample:
        """The prompt and the answer as one row, with labels on the answer."""
        return {"input_ids": self.prompt_ids + self.ids, "labels": [_NO_LOSS] * len(self.prompt_ids) + self.ids}


class Engine:
    """Holds a model in child processes, one for each rank, until it is closed or Python ends.

    `options` are the flags that `gloam engine --help` lists, with underscores. Rows are as in a dataset. A call that is
    refused raises `gloam.Error`, and changes nothing. Ctrl-C ends a call at once, and leaves the engine usable.
    """

    def __init__(self, **options: object) -> None:
        self._program = Program(["engine", *as_flags(options)])
        self._kill = weakref.finalize(self, self._program.kill)
        self._lock = threading.RLock()
        self._latest_id = 0
        self._unfinished_save: int | None = None
        self._since_step: dict[str, Any] = {}
        try:
            self._await(0)
        except BaseException:
            self._kill()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the ranks. A save that Ctrl-C has interrupted is first left to finish."""
        try:
            if self._unfinished_save is not None:
                self._await(self._unfinished_save)
        finally:
            self._unfinished_save = None
            self._kill()

    def tokenize(self, rows: Rows) -> list[Sample]:
        """Each row's `input_ids`, `labels` and any `weights`. Its log-probability i goes with label i + 1."""
        samples: list[Sample] = self._call("tokenize", rows=_listed(rows))
        return samples

    def logprobs(self, rows: Rows, *, temperature: float = 1.0, starting_values: bool = False) -> list[Tensor]:
        """A float32 tensor for each row, whose entry i is log p(token i + 1 | tokens 0 to i), whatever the labels.

        With `starting_values` they are those of the model as it was loaded, which so serves as a reference model.
        """
        fields = {"temperature": float(temperature), "starting_values": bool(starting_values)}
        return [torch.tensor(row, dtype=torch.float32) for row in self._call("logprobs", rows=_listed(rows), **fields)]

    def backward(
        self, rows: Rows, loss: Callable[[list[Tensor]], Tensor] | None = None, *, temperature: float = 1.0
    ) -> float:
        """Adds the gradient of `loss(self.logprobs(rows))` to that of the calls before, and returns the loss.

        That takes one more forward pass than SFT, which is the loss if none is given. Ctrl-C discards the gradients of
        all calls since the last step, since this one's may be among them.
        """
        if loss is None and temperature != 1:
            raise Error("a temperature needs a loss of your own, since SFT has none.")
        with self._lock:
            try:
                samples = self.tokenize(rows)
                value: float | None = None
                gradients: list[Tensor] = []
                if loss is not None:
                    value, gradients = _differentiate(loss, self.logprobs(samples, temperature=temperature))
                found = self._call("backward", rows=samples, gradients=gradients, temperature=float(temperature))
            except KeyboardInterrupt:
                self._send("discard_gradients")
                if self._since_step:
                    warnings.warn("the gradients since the last step are discarded", stacklevel=2)
                self._since_step = {}
                raise
            value = float(found["loss"]) if value is None else value
            sums = {"loss": value, "tokens": found["tokens"]}
            self._since_step = found | {key: self._since_step.get(key, 0) + term for key, term in sums.items()}
            return value

    def discard_gradients(self) -> None:
        self._since_step = {}
        self._call("discard_gradients")

    def step(self, learning_rate: float | None = None) -> dict[str, Any]:
        """Clips the gradient, updates the weights, and clears the gradient.

        Returns `step`, `grad_norm` and `learning_rate`, and as sums over the calls of `backward`, `loss` and `tokens`.
        Any auxiliary losses are those of the last such call.
        """
        with self._lock:
            rate = _or_none(float, learning_rate)
            try:
                metrics: dict[str, Any] = self._call("step", learning_rate=rate) | self._since_step
            except KeyboardInterrupt:  # The step is taken all the same.
                self._since_step = {}
                raise
            self._since_step = {}
            return metrics

    def generate(
        self,
        rows: Rows,
        num_generations: int = 1,
        *,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float = 1.0,
        top_k: int = 0,
        stop_tokens: Sequence[str | int] = (),
        thinking: bool | None = None,
        seed: int | None = None,
        batch_size: int | None = None,
    ) -> list[list[Answer]]:
        """Each row's answers, from the weights as they are now. The keywords are those of `gloam generate`.

        `stop_tokens` are spellings or ids, beside the model's own. Without a `seed`, each call draws anew.
        """
        stops = [stop_tokens] if isinstance(stop_tokens, str) else stop_tokens
        found = self._call(
            "generate",
            rows=_listed(rows),
            num_generations=operator.index(num_generations),
            max_new_tokens=_or_none(operator.index, max_new_tokens),
            temperature=_or_none(float, temperature),
            top_p=float(top_p),
            top_k=operator.index(top_k),
            stop_tokens=[token if isinstance(token, str) else operator.index(token) for token in stops],
            thinking=_or_none(bool, thinking),
            seed=_or_none(operator.index, seed),
            batch_size=_or_none(operator.index, batch_size),
        )

        def answer(prompt_ids: list[int], fields: dict[str, Any]) -> Answer:
            logprobs = torch.tensor(fields.pop("logprobs"), dtype=torch.float32)
            return Answer(prompt_ids, logprobs=logprobs, **fields)

        return [[answer(row["prompt_ids"], fields) for fields in row["answers"]] for row in found]

    def save(self, folder: Folder) -> None:
        """Writes what a run's final/ would hold. The folder must be new or empty, and appears only when it is whole."""
        self._save("save", folder)

    def save_state(self, folder: Folder) -> None:
        """Writes a checkpoint, with the optimizer's state."""
        self._save("save_state", folder)

    def load_state(self, folder: Folder) -> None:
        """Reads a checkpoint that an engine or `gloam train` wrote on any layout, and discards the gradients."""
        self._call("load_state", folder=str(Path(folder).expanduser().absolute()))
        self._since_step = {}

    def _save(self, call: str, folder: Folder) -> None:
        with self._lock:
            self._unfinished_save = self._send(call, folder=str(Path(folder).expanduser().absolute()))
            self._await(self._unfinished_save)

    def _call(self, call: str, **fields: object) -> Any:
        with self._lock:
            try:
                return self._await(self._send(call, **fields))
            except KeyboardInterrupt:
                self._send("cancel")
                raise

    def _send(self, call: str, **fields: object) -> int:
        if not self._kill.alive:
            raise Error("this engine has been closed.")
        try:
            self._program.send({"id": self._latest_id + 1, "call": call, **fields})
        except (TypeError, ValueError) as error:
            raise Error(f"{call}: {error}.") from None
        self._latest_id += 1
        return self._latest_id

    def _await(self, wanted: int) -> Any:
        """Replies to calls that were interrupted come first."""
        while True:
            try:
                reply = self._program.receive()
            except Error:
                self._unfinished_save = None
                raise
            if reply["id"] == self._unfinished_save:
                self._unfinished_save = None
                if "error" in reply and reply["id"] != wanted:
                    warnings.warn(f"an interrupted save has failed: {reply['error']}", stacklevel=2)
            if reply["id"] != wanted:
                continue
            if "error" in reply:
                raise Error(reply["error"])
            return reply["result"]


def _or_none(convert: Callable[[Any], object], value: object) -> object:
    return None if value is None else convert(value)


def _listed(rows: Rows) -> list[Mapping[str, Any]]:
    if isinstance(rows, str | Mapping | os.PathLike):
        raise Error(f'rows is a {type(rows).__name__}, but must be a list of rows, such as [{{"messages": […]}}].')
    return list(rows)


def _differentiate(loss: Callable[[list[Tensor]], Tensor], logprobs: list[Tensor]) -> tuple[float, list[Tensor]]:
    with torch.enable_grad():
        value = loss([row.requires_grad_() for row in logprobs])
    if not (isinstance(value, Tensor) and value.numel() == 1):
        raise Error(f"the loss must return a tensor of one number, and has returned {value!r:.80}.")
    if value.requires_grad:
        torch.autograd.backward(value)
    if all(row.grad is None for row in logprobs):
        raise Error("the loss does not depend on the log-probabilities. Compute it from them with torch's functions.")
    gradients = [torch.zeros_like(row) if row.grad is None else row.grad for row in logprobs]
    for index, gradient in enumerate(gradients):
        if not (value.isfinite() and gradient.isfinite().all()):
            cause = (
                f"the loss is {value.item()}"
                if not value.isfinite()
                else f"the gradient for rows[{index}] is not finite"
            )
            raise Error(f"{cause}, so nothing was added.")
    return value.item(), gradients
