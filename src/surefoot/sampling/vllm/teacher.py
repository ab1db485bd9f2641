"""A teacher behind any vLLM server, which scores the tokens that it is sent through the standard routes."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from surefoot.errors import InputError, RunError
from surefoot.groups import Group, Trajectory
from surefoot.parallel import exchange
from surefoot.parallel.world import World
from surefoot.sampling.vllm.client import Client, Unreachable

CONCURRENT_REQUESTS = 32
RETRY_SECONDS = (1, 4, 16, 64)
TOKENS_PER_COMPARISON = 8192
_ANSWER = "97531"


class ServedTeacher:
    def __init__(self, url: str, world: World, timeout: float) -> None:
        self.given = f"teacher={url}"
        self.world = world
        self.client = Client(url.rstrip("/").removesuffix("/v1"), timeout)
        try:
            served = self.client.call("/v1/models", timeout=min(timeout, 30))["data"][0]
        except (Unreachable, RunError) as error:
            raise InputError(f"{self.given}: {error}. Start it with `vllm serve MODEL`, or give a model.") from None
        self.name: str = served["id"]
        self.ends: frozenset[int] = frozenset()
        """End-of-turn tokens that count as one: each gets the log-prob of them all."""
        self.context: int | None = None
        if served.get("max_model_len"):
            self.context = served["max_model_len"] - 1  # vLLM needs room for one new token.

    def end_of_turn(self, tokenizer: Any) -> int | None:
        """Returns the special token that ends an answer under the teacher server's chat template, if it has one."""
        question = {"role": "user", "content": "a"}
        answered = {"messages": [question, {"role": "assistant", "content": _ANSWER}], "add_generation_prompt": False}
        try:
            tokens = self._call("/tokenize", answered).get("tokens", [])
        except RunError:
            if not self.client.is_healthy():
                raise
            return None
        closing = tokenizer.encode(tokenizer.decode(tokens).partition(_ANSWER)[2], add_special_tokens=False)
        specials = set(tokenizer.get_added_vocab().values())
        return next((token for token in closing if token in specials and tokenizer.decode([token]).strip()), None)

    def first_other_token(self, tokenizer: Any) -> tuple[int, str] | None:
        """Returns the first token id that the teacher's server decodes differently from `tokenizer`, with its text."""
        for start in range(0, len(tokenizer), TOKENS_PER_COMPARISON):
            if found := self._first_other(tokenizer, range(len(tokenizer))[start : start + TOKENS_PER_COMPARISON]):
                return found
        return None

    def _first_other(self, tokenizer: Any, ids: range) -> tuple[int, str] | None:
        try:
            text = self._call("/detokenize", {"tokens": list(ids)})["prompt"]
        except RunError:
            if not self.client.is_healthy():
                raise
            text = ""  # The server refuses an id that it does not have.
        if text == tokenizer.decode(list(ids)):
            return None
        if len(ids) == 1:
            return ids[0], text
        half = len(ids) // 2
        return self._first_other(tokenizer, ids[:half]) or self._first_other(tokenizer, ids[half:])

    def add_column(self, groups: Sequence[Group], name: str) -> list[Group]:
        """Adds the teacher's log-probs as a column. Each worker requests those of the groups that it holds."""
        pool = ThreadPoolExecutor(CONCURRENT_REQUESTS)
        try:
            futures = {}
            for index, group in enumerate(groups):
                if exchange.is_held(self.world, group):
                    futures[index] = [pool.submit(self._logprobs, group, each) for each in group.trajectories]
            scored = list(groups)
            for index, own in futures.items():
                pairs = zip(groups[index].trajectories, own, strict=True)
                trajectories = [each.with_columns(**{name: future.result()}) for each, future in pairs]
                scored[index] = groups[index].with_trajectories(trajectories)
            return scored
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _logprobs(self, group: Group, trajectory: Trajectory) -> np.ndarray:
        if group.images or trajectory.images:
            raise InputError(f"{self.given} cannot be sent images ({group.example.where}). Give the model itself.")
        logprobs = np.zeros(len(trajectory.tokens), np.float32)
        for path in trajectory.paths():
            sequence = group.prompt.tolist() + trajectory.tokens[path].tolist()
            logprobs[path] = self._last_logprobs(sequence, len(path))
            for depth in np.flatnonzero(np.isin(trajectory.tokens[path], list(self.ends)) & trajectory.loss_mask[path]):
                *before, token = sequence[: len(group.prompt) + depth + 1]
                others = [self._last_logprobs([*before, end], 1)[0] for end in sorted(self.ends - {token})]
                logprobs[path[depth]] = np.logaddexp.reduce([logprobs[path[depth]], *others])
        return logprobs[trajectory.loss_mask]

    def _last_logprobs(self, sequence: list[int], count: int) -> list[float]:
        start = len(sequence) - count
        body = {"prompt": sequence, "max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
        entries = self._call("/v1/completions", body)["choices"][0]["prompt_logprobs"][start:]
        return [entry[str(token)]["logprob"] for entry, token in zip(entries, sequence[start:], strict=True)]

    def _call(self, route: str, body: dict[str, Any]) -> Any:
        waits = list(RETRY_SECONDS)
        while True:
            try:
                return self.client.call(route, body | {"model": self.name})
            except Unreachable as error:
                if not waits:
                    raise RunError(f"The teacher at {error}. Once it is back, the same command resumes.") from None
                time.sleep(waits.pop(0))
