"""Plays a verifiers 0.4 task set, in the user's virtual environment. It imports nothing of ours.

It speaks JSON lines on a socket. The first line in holds the settings, and the first line out the tasks.
After that, each line in starts or cancels an episode, and each line out is an episode's result.
"""

import asyncio
import copy
import json
import os
import signal
import socket
import sys
import uuid
from collections.abc import Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

try:
    from pydantic import BaseModel, ValidationError
    from verifiers import v1 as vf
    from verifiers.v1.clients import BaseClientConfig, EvalClientConfig
    from verifiers.v1.configs.agent import agent_config_fields
    from verifiers.v1.configs.retries import RetryConfig
    from verifiers.v1.configs.select import SelectConfig
    from verifiers.v1.dialects.chat import message_to_wire
    from verifiers.v1.runtimes import E2BConfig, ModalConfig, PrimeConfig, SubprocessConfig
    from verifiers.v1.utils.loaders import load_environment, load_harness, resolve_env_config

    if not version("verifiers").startswith("0.4."):
        raise ImportError(f"It has verifiers {version('verifiers')}")
except ImportError as error:
    refusal = {"id": 0, "error": f"{error}. Install 'verifiers>=0.4,<0.5' and uv there."}
    os.write(int(sys.argv[1]), json.dumps(refusal).encode() + b"\n")
    sys.exit(2)

_MAX_TURNS = 32
_HOSTED = (PrimeConfig, ModalConfig, E2BConfig)
_LONGEST_LINE = 2**30


class Refusal(Exception):
    pass


def load(env_id: str, env_args: dict[str, Any]) -> tuple[Any, str]:
    """The environment, and the name of the agent that our model plays."""
    # A copy, since their validation writes into it.
    table = copy.deepcopy(env_args)
    config = resolve_env_config({**table, "taskset": {**table.get("taskset", {}), "id": env_id}})
    agents = agent_config_fields(config)
    ours = [name for name, agent in agents.items() if agent.client is None]
    if len(ours) != 1:
        raise Refusal(
            f"One agent must be left for the model in training, not {len(ours)}. Of {', '.join(agents)}, "
            "give each of the others a client and a model in env_args."
        )
    agents[ours[0]].max_turns = agents[ours[0]].max_turns or _MAX_TURNS
    for name, harness in config.agent_harnesses().items():
        if isinstance(agents[name].runtime, _HOSTED) and "runtime" not in env_args.get(name, {}):
            if load_harness(harness).EXECUTES_CODE:
                raise Refusal(
                    f"The {harness.id} harness runs the model's commands. Say where, with "
                    f'env_args.{name}.runtime.type: "docker", "podman", "apptainer", or "subprocess" for no '
                    f'isolation. For a task that needs no shell, set env_args.{name}.harness.id = "null".'
                )
            agents[name].runtime = SubprocessConfig()
    hosted = BaseClientConfig().base_url
    unasked = None if hosted in json.dumps(env_args) else hosted
    for key, part in _parts(config, "env_args"):
        if isinstance(part, _HOSTED):
            raise Refusal(f"{key} is the hosted runtime {part.type}. Choose one on this machine.")
        if isinstance(part, BaseClientConfig) and part.base_url == unasked:
            raise Refusal(f"{key} would call verifiers' hosted models. Set its base_url.")
        if isinstance(part, RetryConfig) and (part.max_retries or part.rules):
            raise Refusal(f"{key} would put two attempts into one rollout. Leave it out.")
    return load_environment(config), ours[0]


def _parts(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    yield key, value
    members = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    for name, member in value if isinstance(value, BaseModel) else members:
        yield from _parts(member, f"{key}.{name}")


def rows(env: Any, select: dict[str, Any]) -> list[dict[str, Any]]:
    tasks = env.taskset.select(SelectConfig(**select))
    if not tasks.bounded:
        raise Refusal("The task set has no end. Set select.limit.")
    if hidden := [
        name for name, field in tasks.task_type().data_type().model_fields.items() if field.exclude
    ]:
        raise Refusal(f"Its tasks leave {hidden[0]} out of their JSON, so a buffer cannot hold them.")
    return [_row(task.data) for task in tasks]


def _row(data: Any) -> dict[str, Any]:
    """Without the task's position, which would change its problem's id when tasks are added."""
    is_chat = isinstance(data.prompt, list)
    prompt = [message_to_wire(each) for each in data.prompt] if is_chat else None
    return {
        "prompt": prompt or [{"role": "user", "content": data.prompt or data.description or "(no prompt)"}],
        "data": data.model_dump_json(exclude={"idx"}, exclude_defaults=True),
    }


async def play(env: Any, agent: str, order: dict[str, Any]) -> dict[str, Any]:
    kind = env.taskset.task_type()
    task = kind(kind.data_type().model_validate_json(order["task"]), env.config.taskset.task)
    # Their client takes a key from a variable alone, and hides those with this name from its programs.
    variable = f"RL_API_KEY_{order['id']}"
    os.environ[variable] = order["api_key"]
    try:
        client = EvalClientConfig(base_url=order["base_url"], api_key_var=variable)
        episode = await env.run_slot(env.slots(task)[0], vf.ModelContext(order["model"], client))
    finally:
        del os.environ[variable]
    traces = [trace for trace in episode.traces if trace.agent.name == agent]
    errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
    # verifiers would grade what it has, although its clock also runs while our server is busy.
    late = [trace.stop_condition for trace in episode.traces if trace.is_timeout]
    if late or episode.is_timeout:
        return {"timeout": f"A time limit of verifiers ran out: {late[0] if late else errors[-1].message}."}
    if not env.complete(episode):
        return {"error": f"{errors[-1].type}: {errors[-1].message}" if errors else "The episode failed."}
    if len(traces) != 1 or not traces[0].agent.trainable:
        return {"error": f"An episode must hold one trainable run of {agent}, and it has {len(traces)} runs."}
    trace = traces[0]
    scores = {name: reward.score for name, reward in trace.rewards.items() if reward is not None}
    if not scores:
        return {"error": "The task gave no reward."}
    metrics = {name: value for name, value in trace.metrics.items() if value is not None}
    return {"reward": trace.reward, "scores": metrics | scores, "truncated": trace.is_truncated}


def _describe(error: Exception) -> str:
    if isinstance(error, ValidationError):  # Its own text repeats the values, which may be secrets.
        return " ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}." for each in error.errors())
    return str(error) if isinstance(error, Refusal) else f"{type(error).__name__}: {error}"


async def main(link: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=link, limit=_LONGEST_LINE)

    async def send(message: dict[str, Any]) -> None:
        writer.write(json.dumps(message).encode() + b"\n")
        await writer.drain()

    async def answer(order: dict[str, Any]) -> None:
        try:
            result = await play(env, agent, order)
        except Exception as error:
            result = {"error": _describe(error)}
        await send({"id": order["id"], **result})

    settings = json.loads(await reader.readline())
    if settings["env_id"].endswith(".py"):
        # Tool servers are programs of their own, which import the task set too.
        path = Path(settings["env_id"]).expanduser().resolve()
        sys.path.insert(0, str(path.parent))
        os.environ["PYTHONPATH"], settings["env_id"] = str(path.parent), path.stem
    playing: dict[int, Any] = {}
    try:
        env, agent = load(settings["env_id"], settings["env_args"])
        tasks = rows(env, settings["select"])
        async with env.serving():
            # A shared proxy would keep a client for each rollout's address until the run ends.
            env._interception = None
            await send({"id": 0, "rows": tasks, "max_turns": getattr(env.config, agent).max_turns})
            async for line in reader:
                if "task" in (order := json.loads(line)):
                    playing[order["id"]] = asyncio.create_task(answer(order))
                    playing[order["id"]].add_done_callback(partial(playing.pop, order["id"]))
                elif order["id"] in playing:
                    playing[order["id"]].cancel()
            for episode in playing.values():
                episode.cancel()
            await asyncio.gather(*playing.values(), return_exceptions=True)
    except Exception as error:
        await send({"id": 0, "error": _describe(error)})


if __name__ == "__main__":
    # It outlasts a scheduler's signals. They are not ignored, which its programs would inherit.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    os.environ["VF_RUN_ID"] = uuid.uuid4().hex
    asyncio.run(main(socket.socket(fileno=int(sys.argv[1]))))
