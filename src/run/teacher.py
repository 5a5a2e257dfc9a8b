"""What a run must know of its teacher before it samples."""

from contextlib import AsyncExitStack
from dataclasses import dataclass

from ..model.tokenizer import ChatTokenizer, load_tokenizer
from ..orchestrator.clients.teacher import ServerTeacher, check_local_teacher
from .resume.plan import LaunchPlan


@dataclass(frozen=True)
class Teaching:
    server: ServerTeacher | None = None
    """None also for a teacher that the trainer loads."""
    longest_rollout: int | None = None
    inexact_reason: str | None = None


async def open_teacher(
    plan: LaunchPlan, student: ChatTokenizer, cleanup: AsyncExitStack, *, patience: float | None = None
) -> Teaching:
    """Refuses a teacher that does not fit the student. `patience` shortens the wait for a server."""
    config, settings = plan.config.trainer.teacher, plan.config.orchestrator
    if plan.teacher is not None:
        tokenizer = load_tokenizer(plan.teacher.path)
        check_local_teacher(plan.teacher.name, tokenizer, student)
        return Teaching(longest_rollout=tokenizer.context_length)
    if config is None:
        return Teaching()
    client = settings.client.model_copy(update={"connect_timeout": patience}) if patience else settings.client
    server = ServerTeacher(config, client, student)
    cleanup.push_async_callback(server.close)
    await server.connect(settings.sampling.temperature)
    varies = "the teacher's server may score the same tokens differently another time"
    return Teaching(server, server.longest_rollout, None if server.is_deterministic else varies)
