"""`[[stages]]`: whole plans on the tiny model, stopped and resumed, edited, and read by other commands."""

import json
import os
import shlex
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import tomli
import tomli_w
from datasets import load_from_disk

from rl.cli.report.contents import contents
from tests.support.runs import (
    PLUGINS,
    Result,
    assert_twins,
    is_gone,
    jobs_in_this_process,
    launched,
    read_rows,
    rl,
    wait_for,
)

GRADER = "def grade(completion):\n    return sum(map(str.isalpha, completion)) / max(len(completion), 1)\n"
SFT = {"algorithm": "sft", "max_steps": 2}
RL = {"max_steps": 3}
LONGER = {
    "max_steps": 2,
    "drop_solved": True,
    "solved_at": 0,
    "trainer": {"optim": {"lr": 0.001}},
    "orchestrator": {"sampling": {"max_tokens": 6}},
}
PLAN = [SFT, RL, LONGER]
RESUME = ("--ckpt.resume-step", "auto")


@dataclass(frozen=True)
class Project:
    root: Path
    base: dict

    def args(self, name, stages, *flags):
        file = self.root / f"{name}.toml"
        file.write_text(tomli_w.dumps({**self.base, "stages": stages}))
        # A flag of the base settings, which SFT has no use for.
        flags = ("--orchestrator.rollouts-per-example", 4, *flags)
        return [f"@{file}", "--output-dir", str(self.root / name), *map(str, flags)]

    def __call__(self, name, stages, *flags):
        result = rl(*self.args(name, stages, *flags))
        return Result(result.status, result.output, self.root / name)

    def cut(self, name, stage, step):
        """The twin's folder, as a kill leaves it after that step of that stage has been saved."""
        folder = shutil.copytree(self.root / "twin", self.root / name)
        shutil.rmtree(folder / "model")
        for later in range(stage + 1, 4):
            shutil.rmtree(folder / f"stages/{later}")
        if step < PLAN[stage - 1]["max_steps"]:
            shutil.rmtree(folder / f"stages/{stage}/model")
        for path in folder.glob(f"stages/{stage}/*/step_*"):
            if int(path.stem.removeprefix("step_")) > step:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        return folder


@pytest.fixture(scope="module")
def project(tiny_model, shared_server, tmp_path_factory):
    root = tmp_path_factory.mktemp("plans")
    rows = [{"prompt": f"say {number}", "answer": "abc", "task": "say"} for number in range(20)]
    (root / "problems.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (root / "grader.py").write_text(GRADER)
    args = {"dataset_name": str(root / "problems.jsonl"), "reward": f"{root / 'grader.py'}:grade"}
    orchestrator = {
        "batch_size": 8,
        "seq_len": 128,
        "environment": {"id": "qa", "args": args | {"reward_workers": 1}},
        "sampling": {"max_tokens": 4},
        "client": {"base_url": shared_server},
        "eval": {"holdout": 0.2},
    }
    base = {"model": {"name": str(tiny_model)}, "ckpt": {"interval": 1}, "trainer": {"optim": {"lr": 0.003}}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RL_SERVER_TOKEN", "test-token")
        yield Project(root, base | {"orchestrator": orchestrator})


@pytest.fixture(scope="module")
def twin(project):
    with jobs_in_this_process():
        return project("twin", PLAN).succeeded()


def assert_plan_twins(folder, twin):
    for number, stage in enumerate(PLAN, 1):
        assert_twins(folder / f"stages/{number}", twin.folder / f"stages/{number}", stage["max_steps"])
    assert weights(folder) == weights(twin.folder / "stages/3")


def weights(folder):
    return (folder / "model/model.safetensors").read_bytes()


def config_of(folder):
    return tomli.loads((folder / "config.toml").read_text())


def test_each_stage_is_laid_over_the_base_and_takes_over_from_the_one_before(twin):
    one, two, three = (twin.folder / f"stages/{number}" for number in (1, 2, 3))
    configs = [config_of(each) for each in (one, two, three)]
    assert [each["algorithm"] for each in configs] == ["sft", "grpo", "grpo"]
    assert [each["trainer"]["optim"]["lr"] for each in configs] == [0.003, 0.003, 0.001]
    assert [each["orchestrator"]["rollouts_per_example"] for each in configs[1:]] == [4, 4]
    assert [row["step"] for row in read_rows(three / "metrics.jsonl")] == [0, 1, 2]
    assert max(row["completion/mean_tokens"] for row in read_rows(three / "metrics.jsonl")[1:]) > 4

    before = load_from_disk(two / "checkpoints/step_3/buffer")
    unsolved = {row["problem_id"] for row in before if not row["attempts"]}
    assert 0 < len(unsolved) < len(before)
    assert set(load_from_disk(three / "checkpoints/step_2/buffer")["problem_id"]) == unsolved

    held_out = [
        {row["problem_id"] for row in read_rows(each / "evals/step_0.jsonl")} for each in (one, two, three)
    ]
    assert held_out[0] == held_out[1] == held_out[2]
    assert held_out[0] and held_out[0].isdisjoint(before["problem_id"])
    # The same weights, seeds and problems.
    last, first = read_rows(one / "evals/step_2.jsonl"), read_rows(two / "evals/step_0.jsonl")
    assert [row["completion"] for row in last] == [row["completion"] for row in first]
    assert weights(twin.folder) == weights(three) != weights(two)
    assert [each["step"] for each in json.loads((twin.folder / "model/lineage.json").read_text())] == [
        2,
        3,
        2,
    ]


def test_a_plan_that_is_killed_in_each_stage_and_between_them_equals_its_twin(project, twin, one_process):
    # The last is after the last stage, before its model has become the plan's.
    for stage, step in [(1, 1), (1, 2), (2, 1), (2, 3), (3, 0), (3, 2)]:
        folder = project.cut(f"cut-{stage}-{step}", stage, step)
        resumed = project(folder.name, PLAN, *RESUME).succeeded()
        assert_plan_twins(folder, twin)
        trained = resumed.output.count("\nStep ")
        assert trained == sum(each["max_steps"] for each in PLAN[stage - 1 :]) - step


def test_a_real_kill_ends_the_stages_process_too_and_the_plan_resumes_as_its_twin(project, twin):
    pause = [{"type": f"{PLUGINS / 'hooks.py'}:PauseAt", "steps": [2]}]
    plan = [SFT, RL, LONGER | {"orchestrator": LONGER["orchestrator"] | {"callbacks": pause}}]
    folder, log = project.cut("killed", 3, 1), project.root / "log"
    with launched(project.args("killed", plan, *RESUME), log) as process:
        wait_for(lambda: (folder / "stages/3/paused").exists() or process.poll() is not None)
        children = psutil.Process(process.pid).children(recursive=True)
        assert "Another run is writing" in project("killed", plan, *RESUME).output
        os.kill(process.pid, signal.SIGKILL)
    assert children, log.read_text()
    wait_for(lambda: all(map(is_gone, children)), 20)
    assert not (folder / "stages/3/checkpoints/step_2").exists()
    with jobs_in_this_process():
        project("killed", PLAN, *RESUME).succeeded()
    assert_plan_twins(folder, twin)


def test_a_stopped_stage_prints_the_command_that_resumes_the_whole_plan(project, twin, one_process):
    stop = [{"type": f"{PLUGINS / 'hooks.py'}:SignalAt", "step": 2, "signal": int(signal.SIGTERM)}]
    folder = project.cut("stopped", 2, 1)
    stopped = project("stopped", [SFT, RL | {"orchestrator": {"callbacks": stop}}, LONGER], *RESUME)
    assert stopped.status == 128 + signal.SIGTERM and not (folder / "stages/3").exists()
    # Earlier checkpoints are not needed any more.
    shutil.rmtree(folder / "stages/1/checkpoints")
    rl(*shlex.split(stopped.output.splitlines()[-1])[1:]).succeeded()
    assert weights(folder) == weights(twin.folder)


def test_stages_can_be_changed_and_added_until_they_have_run(project, twin, one_process):
    folder = project.cut("edited", 3, 1)
    for stages, cause in [
        (
            [SFT | {"seed": 1}, RL, LONGER],
            "Stage 1 has finished, so these changes to it would have no effect: seed",
        ),
        ([SFT, RL, LONGER | {"solved_at": 1}], "Stage 3 has begun, so these changes"),
        ([SFT, RL], "has reached stage 3"),
    ]:
        refused = project("edited", stages, *RESUME)
        assert (refused.status, cause in refused.output) == (2, True), refused.output
    without_stages = rl("--output-dir", folder, *RESUME, f"@{folder / 'stages/2/config.toml'}")
    assert "these settings have no [[stages]]" in without_stages.output

    shorter = [SFT, RL, LONGER | {"max_steps": 1}]
    project("edited", shorter, *RESUME).succeeded()
    assert weights(folder) == weights(twin.folder / "stages/3/checkpoints/step_1")
    assert "already finished" in project("edited", shorter, *RESUME).succeeded().output
    # It imitates the best rollouts of stage 2.
    imitate = SFT | {"orchestrator": {"offline": {"data": str(folder / "stages/2")}}}
    project("edited", [*shorter, imitate], *RESUME).succeeded()
    assert weights(folder) == weights(folder / "stages/4") != weights(folder / "stages/3")


def environment(**args):
    return {"orchestrator": {"environment": {"args": args}}}


@pytest.mark.parametrize(
    ("stages", "cause"),
    [
        ([RL, {"drop_solvd": True}], "Stage 2: unknown key drop_solvd. Did you mean drop_solved?"),
        ([RL, {"sampling": {"max_tokens": 8}}], "Did you mean orchestrator.sampling?"),
        ([RL, {"drop_solved": "yes"}], "Stage 2: drop_solved: it should be a valid boolean"),
        ([RL, {"max_steps": 0}], "Stage 2: [[stages]]: max_steps = 0"),
        ([RL, {"output_dir": "x"}], "output_dir holds for the whole plan"),
        ([LONGER], "no buffer to filter, because it is the first stage"),
        ([SFT, LONGER], "the stage before it is sft"),
        ([RL, LONGER | environment(dataset_name="other.jsonl")], "it has other data"),
        ([SFT, SFT], "Stage 1: --algorithm sft would ignore orchestrator.rollouts_per_example"),
        ([RL, SFT | {"async_level": 2}], "Stage 2: --algorithm sft would ignore async_level"),
        ([RL, {"orchestrator": {"eval": {"holdout": 0.5}}}], "problems that were trained on"),
        ([RL, environment(dataset_name="gone.jsonl")], "there is no file gone.jsonl"),
        ([RL, environment(answer_column="result")], "Stage 2: "),
        ([RL, {"task": "sai"}], "Stage 2: No problem has the task 'sai'"),
        ([RL, {"trainer": {"lora": {"target_modules": ["q"]}}}], "names 'q'"),
        ([environment(eval_dataset_name="test.jsonl")] * 2, "Give only one of the two"),
        ([], "stages must be a list of tables"),
    ],
)
def test_a_mistake_in_any_stage_is_refused_before_the_first_starts(project, one_process, stages, cause):
    refused = project("refused", stages)
    assert (refused.status, cause in refused.output) == (2, True), refused.output
    assert not refused.folder.exists()


def test_a_dry_run_spells_out_each_stage_and_check_tries_each(project):
    printed = project("dry", PLAN, "--dry-run").succeeded()
    stages = tomli.loads(printed.output)["stages"]
    assert [each["orchestrator"]["sampling"]["max_tokens"] for each in stages] == [4, 4, 6]
    (project.root / "printed.toml").write_text(printed.output)
    assert tomli.loads(rl(f"@{project.root / 'printed.toml'}", "--dry-run").output)["stages"] == stages
    assert "--max-steps has no effect" in project("dry", PLAN, "--max-steps", 9, "--dry-run").output

    record = json.loads(
        rl("check", *project.args("dry", [SFT, RL], "--json")).succeeded().output.splitlines()[-1]
    )
    assert [each["algorithm"] for each in record["stages"]] == ["sft", "grpo"]
    assert record["exact_resume"] and not printed.folder.exists()


def test_the_report_shows_one_history_and_other_commands_read_the_latest_stage(twin):
    shown = contents([twin.folder])
    (run,) = shown["runs"]
    assert run["stages"] == [0, 2, 5]
    assert run["curves"]["loss"]["x"] == [1, 2, 3, 4, 5, 6, 7]
    assert run["curves"]["eval/reward/mean"]["x"] == [0, 2, 5, 7]
    assert {group["step"] for group in run["groups"]} == set(range(8))
    assert run["config"]["stage 3: trainer.optim.lr"] == "0.001"
    ends = [each["other"] for each in shown["comparisons"]]
    assert ends == ["twin, step 7", "twin, stage 1, step 2", "twin, stage 2, step 3", "twin, stage 3, step 2"]

    for command in (["buffer", "stats"], ["ckpt", "list"]):
        assert "stages/3/checkpoints/step_2" in rl(*command, twin.folder).succeeded().output


def test_a_strangers_plan_runs_no_code_unasked_and_leads_nowhere_else(
    project, twin, one_process, monkeypatch
):
    folder = project.cut("theirs", 3, 1)
    grader = project.base["orchestrator"]["environment"]["args"]["reward"]
    plan = config_of(folder)
    plan["stages"].append(environment(reward="theirs.py:grade"))
    (folder / "config.toml").write_text(tomli_w.dumps(plan))
    # The stage would win over the flag.
    refused = rl("--output-dir", folder, *RESUME, "--reward", grader, "--dry-run")
    assert refused.status == 2 and "Stage 4" in refused.output and "--trust-code" in refused.output

    shutil.copy(twin.folder / "config.toml", folder)
    rl("--output-dir", folder, *RESUME, "--dry-run").succeeded()

    monkeypatch.setattr("rl.run.trust.own.was_written_in_place", lambda folder: False)
    for link in (folder / "stages/2/evals/step_9.jsonl", folder / "stages/4"):
        link.symlink_to(project.root / "grader.py")
        assert f"{link} leads to" in rl("report", folder, "--out", folder / "report.html").output
        link.unlink()


def test_a_stage_after_sft_starts_a_new_buffer(project, twin):
    first, out = twin.folder / "stages/1", project.root / "after-sft"
    assert "no buffer to filter" in rl("stage", first, "--drop-solved", "--output-dir", out).output
    flags = ["--algorithm", "grpo", "--orchestrator.rollouts-per-example", 4, "--max-steps", 1]
    rl("stage", first, "--output-dir", out, *flags).succeeded()
    assert weights(out) == weights(twin.folder / "stages/2/checkpoints/step_1")
    # The other way round, the buffer's and the sampler's saved keys are left out.
    rl("stage", out, "--algorithm", "sft", "--output-dir", project.root / "back", "--dry-run").succeeded()


def test_a_new_run_sets_a_plan_aside_and_a_plan_never_resumes_a_single_run(project, twin, one_process):
    folder = project.cut("reused", 2, 1)
    assert "would set" in project("reused", PLAN, "--model-name", folder / "stages/1/model").output
    branch = ("--ckpt.resume-from", twin.folder / "stages/1")
    assert "Stage 1: It has no step left" in project("reused", PLAN, *branch).output
    project("reused", PLAN, "--no-stages", "--max-steps", 1).succeeded()
    assert len(list(folder.glob("previous/*/stages/*/checkpoints"))) == 2
    assert "holds a single run" in project("reused", PLAN, *RESUME).output


def test_an_adapter_is_trained_on_or_else_merged(project, one_process):
    def lora(rank):
        return SFT | {"max_steps": 1, "trainer": {"lora": {"rank": rank}}}

    flags = ("--no-eval", "--orchestrator.rollouts-per-example", 8, "--no-orchestrator.sampling.max-tokens")
    flags += ("--no-orchestrator.client.base-url",)
    folder = project("lora", [lora(2), lora(2), lora(4)], *flags).succeeded().folder
    adapters = [json.loads((folder / f"stages/{at}/model/adapter_config.json").read_text()) for at in (2, 3)]
    bases = [project.base["model"]["name"], str(folder / "stages/3/inputs/model")]
    assert [each["base_model_name_or_path"] for each in adapters] == bases
    rl("ckpt", "export", folder, project.root / "merged").succeeded()
    assert len(json.loads((project.root / "merged/lineage.json").read_text())) == 3
