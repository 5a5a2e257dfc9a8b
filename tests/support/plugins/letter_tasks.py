"""A verifiers 0.4 task set. Its harness needs no download, and starts a program only to hang."""

import asyncio
import os

import httpx
import verifiers.v1 as vf

__all__ = ["LetterTasks", "TwoTurns"]


class LetterData(vf.TaskData):
    fault: str = ""


class LetterTask(vf.Task[LetterData]):
    @vf.reward(weight=2.0)
    async def letters(self, trace: vf.Trace) -> float:
        if self.data.fault == "grader":
            raise ValueError("the grader broke")
        return sum(character.isalpha() for character in trace.last_reply) / 8

    @vf.reward(weight=0.0)
    async def slow(self, trace: vf.Trace) -> float:
        await asyncio.sleep(60 * (self.data.fault == "slow grader"))
        return 0.0

    @vf.metric
    async def turns(self, trace: vf.Trace) -> float:
        return trace.num_turns


class LetterConfig(vf.TasksetConfig):
    faults: tuple[str, ...] = ("",) * 5


class LetterTasks(vf.Taskset[LetterTask, LetterConfig]):
    def load(self):
        for index, fault in enumerate(self.config.faults):
            limits = {"slow grader": {"scoring": 0.2}, "slow harness": {"agent": 1}}.get(fault, {})
            data = LetterData(prompt=f"say {index}", fault=fault, timeout=limits)
            yield LetterTask(data, self.config.task)


class TwoTurns(vf.Harness[vf.HarnessConfig]):
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        if data.fault == "hang":
            await runtime.run(["sleep", "4242"], {})
        if data.fault == "crash":
            os._exit(3)
        messages = [{"role": "user", "content": data.prompt}]
        async with httpx.AsyncClient(headers={"authorization": f"Bearer {secret}"}) as client:
            for _ in range(50 if data.fault == "endless" else 2):
                body = {"model": ctx.model, "messages": messages}
                answer = await client.post(f"{endpoint}/chat/completions", json=body, timeout=60)
                if answer.is_error:
                    return vf.ProgramResult(exit_code=1, stdout="", stderr=answer.text)
                messages += [answer.json()["choices"][0]["message"], {"role": "user", "content": "more"}]
        await asyncio.sleep(60 * (data.fault == "slow harness"))
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")
