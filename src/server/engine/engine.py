"""The thread that owns the model. It serves requests and weight updates as the scheduler orders them."""

import logging
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path

import torch

from ...core.errors import first_line
from ...core.memory import return_freed_memory
from ...model.tokenizer import load_tokenizer
from ...protocol.errors import ApiError
from ..config import InferenceConfig
from .generation import Generation
from .runner import Context, Prediction
from .sampling import Token, draw_tokens
from .scheduler import Choice, Command, Job, Scheduler
from .startup import LoadedModel, load_runner
from .updates import Update

logger = logging.getLogger(__name__)

# A batch arrives as a burst of requests. An idle engine lets it come in, which saves a pass or two.
_BURST_GAP_SECONDS = 0.005
_BURST_SECONDS = 0.05
_STOP_SECONDS = 30.0


class Engine:
    def __init__(self, path: Path, config: InferenceConfig) -> None:
        """Returns once the model is loaded."""
        self.tokenizer = load_tokenizer(path)
        self.weight_version: str | None = None
        self.failure: ApiError | None = None
        self._config = config
        self._folder: Path | None = None
        self._is_asleep = False
        self._overtaken: weakref.WeakSet[Job] = weakref.WeakSet()
        """Requests for the version that the server held when an update came in flight."""
        self._changed = threading.Condition()
        self._arrivals: list[Job | Command] = []
        self._running: dict[Context, tuple[Choice, Generation]] = {}
        loaded: Future[LoadedModel] = Future()
        self._thread = threading.Thread(target=self._main, args=(path, loaded), name="engine", daemon=True)
        self._thread.start()
        self.model = loaded.result()

    def submit(self, job: Job) -> None:
        self._enqueue(job)

    def update_weights(self, folder: Path, version: str, *, in_flight: bool = False) -> Future[None]:
        """Earlier requests finish on the old weights or, `in_flight`, go on with the new. Later ones wait."""
        return self._schedule(partial(self._update, folder, version, in_flight), in_flight)

    def sleep(self) -> Future[None]:
        """Give memory back until the next update. A request before that reads the last update again."""
        return self._schedule(self._sleep)

    def close(self) -> None:
        with self._changed:
            self.failure = self.failure or ApiError(503, "The server is shutting down.")
            self._changed.notify()
        self._thread.join(_STOP_SECONDS)

    def _schedule(self, run: Callable[[], None], in_flight: bool = False) -> Future[None]:
        task = Command(run, Future(), in_flight)
        task.done.set_running_or_notify_cancel()
        self._enqueue(task)
        return task.done

    def _enqueue(self, work: Job | Command) -> None:
        with self._changed:
            if self.failure is not None:
                work.fail(self.failure)
                return
            self._arrivals.append(work)
            self._changed.notify()

    @torch.inference_mode()
    def _main(self, path: Path, loaded: Future[LoadedModel]) -> None:
        # All tensor work stays on this thread: a second one would start a second pool of workers.
        try:
            if self._config.threads is not None:
                torch.set_num_threads(self._config.threads)
            self.model = load_runner(path, self._config, self.tokenizer.context_length)
        except BaseException as error:
            loaded.set_exception(error)
            return
        self._scheduler = Scheduler(
            self._config.max_sequences if self.model.runner.interleaves else 1,
            may_pause=self.model.runner.interleaves,
        )
        loaded.set_result(self.model)
        try:
            while self._wait_for_work():
                self._admit()
                self._step()
        except BaseException as error:
            logger.exception("The engine failed.")
            self.failure = ApiError(503, f"The engine failed: {first_line(error)}")
        self._fail_everything()

    def _wait_for_work(self) -> bool:
        with self._changed:
            if not self._scheduler and not self._arrivals:
                self._changed.wait_for(lambda: self._arrivals or self.failure)
                deadline = time.monotonic() + _BURST_SECONDS
                while time.monotonic() < deadline and self._changed.wait(_BURST_GAP_SECONDS):
                    pass
            arrivals, self._arrivals = self._arrivals, []
        for work in arrivals:
            self._scheduler.add(work)
        return self.failure is None

    def _admit(self) -> None:
        self._set_aside(self._scheduler.drop_cancelled())
        while (command := self._scheduler.take_command()) is not None:
            self._perform(command)
        self._set_aside(self._scheduler.fill())
        started = [(choice, choice.generation or self._start(choice)) for choice in self._scheduler.running]
        # A pass gives logits for as many contexts as may run. A prompt that is scored takes the free places.
        free = self._config.max_sequences - len(started) if self.model.runner.interleaves else 0
        self._running = {}
        for choice, generation in started:
            if generation is not None:
                contexts = generation.next_contexts(1 + free)
                self._running |= dict.fromkeys(contexts, (choice, generation))
                free -= len(contexts) - 1

    def _set_aside(self, choices: list[Choice]) -> None:
        for choice in choices:
            for context in choice.generation.contexts if choice.generation else ():
                self.model.runner.forget(context)

    def _start(self, choice: Choice) -> Generation | None:
        job = choice.job
        if not self._may_answer(job):
            held = "its starting weights" if self.weight_version is None else f"version {self.weight_version}"
            message = f"The request is for weight version {job.weight_version}, but the server holds {held}."
            job.fail(ApiError(409, message, param="weight_version", code="weight_version_mismatch"))
        if not job.cancelled.is_set():
            if self._is_asleep and self._folder is not None:
                self._load(self.model.reader.read(self._folder))
            choice.generation = Generation(choice.index, job.orders[choice.index], self.tokenizer)
        return choice.generation

    def _may_answer(self, job: Job) -> bool:
        return job.weight_version in (None, self.weight_version) or job in self._overtaken

    def _perform(self, task: Command) -> None:
        # Only after `run` has returned, so that files are unmapped before the caller may delete them.
        try:
            task.run()
        except ApiError as error:
            task.fail(error.with_traceback(None))
        except BaseException:
            self._arrivals.append(task)  # So that it fails with everything else.
            raise
        else:
            task.done.set_result(None)

    def _update(self, folder: Path, version: str, in_flight: bool) -> None:
        try:
            heads = self.model.steering.read(folder)
            update = self.model.reader.read(folder)
        except Exception as error:
            raise ApiError(400, f"{first_line(error)} The weights are unchanged.", param="path") from None
        self._overtaken = weakref.WeakSet(
            filter(self._may_answer, self._scheduler.jobs() if in_flight else ())
        )
        # Their keys and values are computed again, so that each token comes from one version alone.
        self._set_aside(self._scheduler.running)
        # A failure from here on stops the engine, so that a mixture of versions is never served.
        self._load(update)
        self.model.steering.use(heads)
        self._folder, self.weight_version = folder, version

    def _load(self, update: Update) -> None:
        self.model.runner.load(update)
        self._is_asleep = False

    def _sleep(self) -> None:
        if self._folder is None:
            raise ApiError(409, "The server can sleep only after a weight update, from which it would wake.")
        self._is_asleep = True
        self.model.runner.release()
        return_freed_memory()
        torch.cuda.empty_cache()

    def _step(self) -> None:
        runner = self.model.runner
        behind = list(self._running)
        while known := runner.recall(behind):
            self._sample(known)
            behind = [context for each in known for context in each.contexts if context in self._running]
        if self._running:
            self._sample(runner.predict(list(self._running)))

    def _sample(self, predictions: list[Prediction]) -> None:
        waiting = [(context, each.logits) for each in predictions for context in each.contexts]
        tokens = draw_tokens(
            [self._running[context][1].next_draw(context, logits) for context, logits in waiting]
        )
        for (context, _), token in zip(waiting, tokens, strict=True):
            if context not in self._running:  # Another prefix of its prompt has ended the sequence.
                continue
            choice, generation = self._running[context]
            if token is None:
                choice.job.fail(ApiError(500, "The model gave logits that are not finite."))
            if token is None or choice.job.cancelled.is_set():
                self._end(choice, generation)
            elif generation.prompt_scores and context is not generation.context:
                generation.prompt_scores.add(context, token)
                del self._running[context]
                self._set_aside([choice] if generation.prompt_scores.is_done else [])
            else:
                self._advance(choice, generation, token)

    def _advance(self, choice: Choice, generation: Generation, token: Token) -> None:
        generation.advance(token)
        if generation.finish_reason:
            self._end(choice, generation)
        if generation.finish_reason or choice.job.stream:
            choice.job.deliver(generation.take_chunk(self.weight_version))

    def _end(self, choice: Choice, generation: Generation) -> None:
        self._scheduler.finish(choice)
        for context in generation.contexts:
            self._running.pop(context, None)
        self._set_aside([choice])

    def _fail_everything(self) -> None:
        with self._changed:
            assert self.failure is not None
            for work in [*self._scheduler.unfinished(), *self._arrivals]:
                work.fail(self.failure)
