"""Programs graded per second by the code reward, against starting Python on each with no sandbox."""

import asyncio
import os
import subprocess
import sys
import time
from contextlib import closing

from benchmarks._figures import spread

from rl.core.records import Score
from rl.orchestrator.rewards.config import CodeReward
from rl.orchestrator.rewards.functions import Attempt
from rl.orchestrator.rewards.rubric import Rubric

PROGRAMS, ROUNDS = 40, 3
FUNCTION = "def add(a, b):\n    return a + b\n"
ASSERTS = {"test_list": [f"assert add({n}, 2) == {n + 2}" for n in range(3)]}
PAIRS = {"inputs": [f"{n} 2" for n in range(10)], "outputs": [str(n + 2) for n in range(10)]}
# Each would give the right answer if it got through, and stops by itself if nothing else stops it.
MISBEHAVING = {
    "wrong": "add = max",
    "endless": "import time\nend = time.time() + 30\nwhile time.time() < end: pass",
    "forking": "import os, time\nfor _ in range(200): os.fork() or time.sleep(30) or os._exit(0)",
    "memory-hungry": "held = [b'x' * 10**8 for _ in range(20)]",
}


def main() -> bool:
    cores = len(os.sched_getaffinity(0))
    with closing(Rubric([CodeReward()], workers=cores, timeout=60)) as rubric:

        def grade(program: str, row: dict, count: int) -> set[float]:
            scores = asyncio.run(rubric.score([Attempt("", program, columns=row)] * count))
            return {each.reward if isinstance(each, Score) else sys.exit(str(each)) for each in scores}

        work = {
            "3 asserts": lambda: grade(FUNCTION, ASSERTS, PROGRAMS),
            "10 input and output pairs": lambda: grade(
                "print(sum(map(int, input().split())))", PAIRS, PROGRAMS
            ),
            "3 asserts, in a bare Python": lambda: asyncio.run(bare(cores)),
        }
        is_right = grade(FUNCTION, ASSERTS, 2 * cores) == {1}  # Also starts the workers.
        rates: dict[str, list[float]] = {name: [] for name in work}
        for _ in range(ROUNDS):
            for name, function in work.items():
                started = time.perf_counter()
                is_right &= function() == {1}
                rates[name].append(PROGRAMS / (time.perf_counter() - started))
        print(f"Programs a second with {cores} workers, at a load average of {os.getloadavg()[0]:.1f}:")
        for name, values in rates.items():
            print(f"  {name:<30}{spread(values)}")
        for name, program in MISBEHAVING.items():
            started = time.perf_counter()
            (reward,) = grade(f"{FUNCTION}{program}", ASSERTS, 1)
            print(f"The {name} program scores {reward:g}, after {time.perf_counter() - started:.2f} s.")
            is_right &= reward == 0
    return is_right


async def bare(cores: int) -> set[float]:
    slots, command = (
        asyncio.Semaphore(cores),
        [sys.executable, "-c", FUNCTION + "\n".join(ASSERTS["test_list"])],
    )

    async def run() -> float:
        async with slots:
            return float(await asyncio.to_thread(subprocess.call, command) == 0)

    return set(await asyncio.gather(*(run() for _ in range(PROGRAMS))))
