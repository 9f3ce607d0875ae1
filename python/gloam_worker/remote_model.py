"""A model at a vLLM or SGLang server, as the sampler of an RL run or as its teacher."""

import functools
import random
import uuid
from dataclasses import dataclass
from pathlib import Path

from gloam_worker import replies, servers
from gloam_worker.errors import WorkerError
from gloam_worker.replies import Replies
from gloam_worker.tokenizer import has_tokenizer, load_tokenizer
from gloam_worker.vocabulary import another_vocabulary

_TRIAL_PROMPT = [1, 2, 3, 4]
_COLD_TRIAL = servers.Sampling(max_new_tokens=8, temperature=0.01, seed=0)  # vLLM allows no colder one.
_HOW_TO_TEMPER = {
    servers.Vllm.name: "with --logprobs-mode processed_logprobs",
    servers.Sglang.name: "without SGLANG_RETURN_ORIGINAL_LOGPROB",
}
_TOKENS_A_REQUEST = 512


@dataclass(frozen=True)
class Draw:
    prompts: list[list[int]]
    answers_per_prompt: int
    max_new_tokens: list[int]  # For each prompt.
    temperature: float
    stop_ids: list[int]
    seed: int


class RemoteModel:
    """`adapter` is always a folder that the server can see, or None for the base."""

    def __init__(self, url: str, timeout: float) -> None:
        self._url = url
        self._server = servers.connect(url, timeout)
        self._loaded: dict[str, str] = {}  # The server's name for a folder. There is at most one.

    def open(self, temperature: float) -> Replies:
        name = self._server.name
        if temperature not in (0, 1) and not self._tempers():  # Greedy decoding is scored at 1 on both sides.
            raise WorkerError(
                f"{name} at {self._url} gives log-probabilities from before the temperature, so they cannot be "
                f"compared with the trainer's at {temperature:g}. Use --temperature 1, or start it "
                f"{_HOW_TO_TEMPER[name]}"
            )
        yield replies.result(server=name, model=self._server.model)

    def draw(self, adapter: str | None, wanted: Draw) -> Replies:
        if adapter:
            yield from self._load(adapter)
        name, seeds = self._loaded[adapter] if adapter else None, random.Random(wanted.seed)

        def sample(request: tuple[list[int], int, int]) -> servers.Sampled:
            prompt, most, seed = request
            stop_ids = tuple(wanted.stop_ids)
            sampling = servers.Sampling(most, wanted.temperature, stop_ids=stop_ids, seed=seed)
            answer = self._server.sample(prompt, sampling, name)
            if not 0 < len(answer.ids) <= most or not set(stop_ids).isdisjoint(answer.ids[:-1]):
                raise WorkerError(
                    f"{self._server.name} at {self._url} gave an answer of {replies.counted(len(answer.ids), 'token')} "
                    "that does not end where it should. It may have aborted the request; see its log"
                )
            return answer

        # One request for each answer, since SGLang's unloading can hang after one for several.
        requests = [
            (ids, most, seeds.getrandbits(31))
            for ids, most in zip(wanted.prompts, wanted.max_new_tokens, strict=True)
            for _ in range(wanted.answers_per_prompt)
        ]
        yield replies.result(answers=list(map(vars, servers.concurrently(sample, requests, servers.ANSWERS_AT_ONCE))))

    def score(self, adapter: str | None, sequences: list[list[int]]) -> Replies:
        if adapter and adapter not in self._loaded:
            yield from self._load(adapter)
        score = functools.partial(self._server.score, adapter=self._loaded[adapter] if adapter else None)
        yield replies.result(logprobs=servers.concurrently(score, sequences, servers.REQUESTS_AT_ONCE))

    def close(self) -> Replies:
        yield from self._unload()
        yield replies.result()

    def require_vocabulary_of(self, model: Path) -> Replies:
        """Neither server lists its vocabulary, but both decode ids. So tokens that only the server has go unseen."""
        if has_tokenizer(model):
            tokenizer = load_tokenizer(model)
            ids = sorted(tokenizer.vocabulary())
            runs = [ids[start : start + _TOKENS_A_REQUEST] for start in range(0, len(ids), _TOKENS_A_REQUEST)]
            for run, text in zip(runs, self._decode(runs), strict=True):
                if text == (own := tokenizer.decode_as_served(run)):
                    continue
                for token, spelling in zip(run, self._decode([[token] for token in run]), strict=True):
                    if spelling != (ours := tokenizer.decode_as_served([token])):
                        raise another_vocabulary(self._url, f"token {token}", ours, spelling)
                # Tokens that hold part of a character all look alike when they are alone.
                raise another_vocabulary(self._url, f"the text of tokens {run[0]} to {run[-1]}", own, text)
        else:
            yield replies.note(f"{model} has no tokenizer, so its vocabulary is not compared with that of {self._url}")
        yield replies.result()

    def _decode(self, sequences: list[list[int]]) -> list[str]:
        try:
            return servers.concurrently(self._server.decode, sequences, servers.REQUESTS_AT_ONCE)
        except servers.RefusalError as error:
            raise WorkerError(
                f"{self._server.name} does not decode the model's tokens, so it has no tokenizer or another. {error}"
            ) from error

    def _tempers(self) -> bool:
        """No route tells. But after a cold temperature the drawn tokens are all but certain, and before it not."""
        drawn = self._server.sample(_TRIAL_PROMPT, _COLD_TRIAL, None)
        untempered = self._server.score(_TRIAL_PROMPT + drawn.ids, None)[-len(drawn.ids) :]
        return sum(drawn.logprobs) > sum(untempered) / 2

    def _load(self, adapter: str) -> Replies:
        yield from self._unload()
        name = f"gloam-{uuid.uuid4().hex[:12]}"
        self._server.load_adapter(name, str(Path(adapter).absolute()), may_have_it=False)
        self._loaded[adapter] = name

    def _unload(self) -> Replies:
        if self._loaded:
            _, name = self._loaded.popitem()
            try:
                self._server.unload_adapter(name)
            except servers.RefusalError as error:  # A server that was started again has forgotten it.
                yield replies.note(f"warning: {self._server.name} may still have the adapter {name} loaded: {error}")


@functools.cache
def remote_model(url: str, timeout: float) -> RemoteModel:
    """The same one for every request, since it knows which adapter the server has."""
    return RemoteModel(url, timeout)
