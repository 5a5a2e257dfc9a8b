"""Whether a teacher fits its student, and a teacher that is a server which returns prompt logprobs."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

from ...core.concurrency import gather_or_cancel
from ...core.errors import RunError, UserError
from ...core.records import Sample, Trace
from ...model.tokenizer import ChatTokenizer
from ...trainer.config import TeacherConfig
from ...trainer.teacher import bounded, readable
from .config import ClientConfig, read_key
from .connection import Connection, Json, NoResponse, RequestRejected, ServerUnreachable, completion_request

logger = logging.getLogger(__name__)

_SAME_IDS = "A teacher scores the student's own token ids, so the two need the same tokenizer."
_TRIAL_TOKENS = 512
# An answer holds a JSON object for each token of its prompt.
_REQUESTS_AT_ONCE = 32
_RETRY_SECONDS = 0.5


def check_local_teacher(name: str, teacher: ChatTokenizer, student: ChatTokenizer) -> None:
    if teacher.fingerprint != student.fingerprint:
        ours, theirs = (
            {index: token for token, index in each.ids_by_token.items()} for each in (student, teacher)
        )
        index = min(index for index in {*ours, *theirs} if ours.get(index) != theirs.get(index))
        raise UserError(_other_token(name, index, theirs.get(index), ours.get(index)))
    _check_ends(name, teacher.end_token_ids, student)


class ServerTeacher:
    """Its scores are no part of a checkpoint: after a resume, the queued batches are scored again."""

    def __init__(self, config: TeacherConfig, client: ClientConfig, tokenizer: ChatTokenizer) -> None:
        assert config.base_url is not None
        self._client, self._tokenizer, self._model = client, tokenizer, config.name
        self._name = f"at {config.base_url}"
        key = read_key(config.api_key_var) if config.api_key_var else None
        self._connection = Connection(
            config.base_url, key, timeout=client.timeout, patience=client.connect_timeout
        )
        self._slots = asyncio.Semaphore(min(client.max_concurrent, _REQUESTS_AT_ONCE))
        self._vocabulary = max(tokenizer.ids_by_token.values()) + 1
        self._text_of = cache(lambda token: tokenizer.decode([token], skip_special_tokens=False))
        self.longest_rollout: int | None = None
        self.is_deterministic = False

    async def connect(self, temperature: float) -> None:
        """Wait for the server, and refuse one that cannot teach this student."""
        try:
            card = self._card((await self._ask(partial(self._connection.get, "/v1/models"))).get("data"))
            if temperature != 1 and card.get("owned_by") != "rl":
                raise RunError(
                    f"The teacher {self._name} gives its prompt logprobs at temperature 1, and the rollouts "
                    f"are sampled at {temperature:g}. Sample at 1, or use `rl serve` or a local teacher."
                )
            self._model = card["id"]
            # A server wants room for a token after the prompt.
            self.longest_rollout = card["max_model_len"] - 1 if card.get("max_model_len") else None
            with suppress(RequestRejected, ServerUnreachable):
                self.is_deterministic = bool((await self._connection.get("/health")).get("deterministic"))
            await self._try_tokens()
            await self._try_ending()
        except RunError as error:
            raise UserError(str(error)) from None

    async def score(self, samples: Sequence[Sample]) -> list[Sample]:
        async def scored(sample: Sample) -> Sample:
            rollout = sample.rollout
            by_trace = await gather_or_cancel(
                self._score(each, rollout.temperature) for each in rollout.traces
            )
            return replace(sample, teacher_logprobs=tuple(each for own in by_trace for each in own))

        return await gather_or_cancel(map(scored, samples))

    async def close(self) -> None:
        await self._connection.close()

    def _card(self, listing: object) -> Json:
        cards = [each for each in listing if isinstance(each, dict)] if isinstance(listing, list) else []
        fitting = [card for card in cards if card.get("id") and self._model in (None, card["id"])]
        if len(fitting) != 1:
            names = ", ".join(str(card.get("id")) for card in cards[:8]) or "no model"
            raise RunError(f"The teacher {self._name} lists {names}. Choose one with --trainer.teacher.name.")
        return fitting[0]

    async def _try_tokens(self) -> None:
        """Some from all over the vocabulary, and the last ones, where makers add their own."""
        size, room = self._vocabulary, min(self.longest_rollout or _TRIAL_TOKENS, _TRIAL_TOKENS) - 1
        spread = range(0, size, math.ceil(size / _TRIAL_TOKENS))
        tokens = sorted({*spread, *range(size)[-_TRIAL_TOKENS // 2 :]})
        for start in range(0, len(tokens), room):
            await self._prompt_logprobs((0, *tokens[start : start + room]), 1.0)

    async def _try_ending(self) -> None:
        """A server does not tell its end tokens, so it is asked for a short answer."""
        prompt = self._tokenizer.encode(
            self._tokenizer.chat.render([{"role": "user", "content": "Say only: yes"}])
        )
        if (room := min((self.longest_rollout or math.inf) - len(prompt), 32)) > 0:
            choice = await self._complete(
                completion_request(prompt, seed=0, temperature=0, max_tokens=int(room))
            )
            if choice.get("finish_reason") == "stop" and choice.get("token_ids"):
                _check_ends(self._name, choice["token_ids"][-1:], self._tokenizer)

    async def _score(self, trace: Trace, temperature: float) -> list[float]:
        if not (positions := [at for at, trainable in enumerate(trace.trainable) if trainable and at]):
            return []
        token_ids = readable(trace.token_ids[: positions[-1] + 1], self._vocabulary)
        logprobs = await self._prompt_logprobs(token_ids, temperature)
        return [bounded(logprobs[at - 1], trace.token_ids[at], self._vocabulary) for at in positions]

    async def _prompt_logprobs(self, token_ids: Sequence[int], temperature: float) -> list[float]:
        """Of each token but the first. The text that comes with each shows whether the ids mean the same."""
        body = completion_request(token_ids, seed=0, temperature=temperature, max_tokens=1)
        choice = await self._complete({**body, "prompt_logprobs": 0, "return_token_ids": False})
        try:
            pairs = zip(token_ids[1:], choice["prompt_logprobs"][1:], strict=True)
            entries = [(token, found[str(token)]) for token, found in pairs]
            logprobs = [float(entry["logprob"]) for _, entry in entries]
        except (LookupError, TypeError, ValueError):
            raise RunError(
                f"The teacher {self._name} did not return prompt_logprobs for each token. "
                "Use vLLM or `rl serve`."
            ) from None
        for token, entry in entries:
            ours, theirs = self._text_of(token), str(entry.get("decoded_token") or "")
            if _differ(ours, theirs):
                raise RunError(_other_token(self._name, token, theirs, ours))
        return logprobs

    async def _complete(self, body: Json) -> Json:
        async with self._slots:
            answer = await self._ask(partial(self._connection.sample, {**body, "model": self._model}))
        choices = answer.get("choices")
        return choices[0] if isinstance(choices, list) and choices and isinstance(choices[0], dict) else {}

    async def _ask(self, send: Callable[[], Awaitable[Json]]) -> Json:
        """A server that is down or busy is waited for, and a request that it fails is tried again."""
        tries, deadline = 0, None
        while True:
            try:
                return await send()
            except (ServerUnreachable, NoResponse, RequestRejected) as error:
                deadline = deadline or time.monotonic() + self._client.connect_timeout
                refusal = error if isinstance(error, RequestRejected) else None
                if isinstance(error, ServerUnreachable) or (refusal and refusal.status == 429):
                    is_over = time.monotonic() > deadline
                else:
                    tries += 1
                    is_over = tries > self._client.max_retries or bool(refusal and not refusal.may_pass)
                if is_over:
                    is_key = refusal and refusal.is_about_the_key
                    advice = " Name its key's variable with --trainer.teacher.api-key-var." if is_key else ""
                    raise RunError(f"The teacher {self._name} failed: {error}.{advice}") from None
            await asyncio.sleep(_RETRY_SECONDS)


def _differ(ours: str, theirs: str) -> bool:
    """Servers have their own ways to show spaces, special tokens and bytes that are part of a character."""
    if ours == theirs:
        return False
    ours, theirs = ("".join(text.lstrip("▁Ġ").split()) for text in (ours, theirs))
    return bool(theirs) and ours != theirs and (ours + theirs).isascii() and (ours + theirs).isprintable()


def _other_token(name: str, index: int, theirs: str | None, ours: str | None) -> str:
    theirs, ours = (repr(token)[:60] if token else "no token" for token in (theirs, ours))
    return f"The id {index} is {theirs} to the teacher {name}, and {ours} to the student. {_SAME_IDS}"


def _check_ends(name: str, ends: Collection[int], student: ChatTokenizer) -> None:
    """A teacher punishes every other way to end a turn, and the student's rollouts would grow and grow."""
    if not (unknown := set(ends) - student.end_token_ids):
        return
    shown = ", ".join(repr(student.decode([token], skip_special_tokens=False)) for token in sorted(unknown))
    problem = (
        f"The teacher {name} ends a turn with {shown}, at which the student does not stop, so the student "
        f"may learn never to end. Add {sorted(unknown)} to eos_token_id in its generation_config.json."
    )
    if len(unknown) == len(ends):
        raise UserError(problem)
    logger.warning("%s", problem)
