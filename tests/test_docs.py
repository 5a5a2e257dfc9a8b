"""The manual's commands run, its links lead somewhere, and its list of keys is current."""

import re
import runpy
import shlex
import shutil
from pathlib import Path
from typing import get_args

import pytest

from rl.cli import COMMANDS
from rl.trainer.config import AlgorithmName
from tests.support.runs import rl
from tests.support.samples import make_pairs, make_trainer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def commands_of(page):
    for language, block in re.findall(r"```(sh|python|toml)\n(.*?)```", page.read_text(), re.S):
        if language == "toml":
            yield from [["plan", block]] if "[[stages]]" in block else []
            continue
        if language == "python":
            # Only what makes the input of a later command.
            yield from [["python", block]] if ".save_to_disk(" in block else []
            continue
        for line in block.replace("\\\n", " ").splitlines():
            for command in line.split(" && "):
                words = shlex.split(command, comments=True)
                if words[:1] in (["rl"], ["scripts/rl"], ["cd"]):
                    yield words


@pytest.fixture
def follow(run, tiny_model, shared_server, tmp_path, monkeypatch, one_process):
    """Runs a page's commands on the tiny model, and returns all that they printed."""
    monkeypatch.chdir(tmp_path)
    for folder in ("configs", "examples"):
        Path(folder).symlink_to(ROOT / folder)
    shutil.copy(run.config, "run.toml")
    small = ["--orchestrator.batch-size", 8, "--orchestrator.client.base-url", shared_server]
    small += ["--orchestrator.sampling.max-tokens", 4, "--orchestrator.seq-len", 400]

    def follow(page, *flags):
        plans = {}
        commands = list(commands_of(ROOT / page))
        assert commands
        printed = ""
        for program, *words in commands:
            if program == "python":
                exec(words[0].replace("step_30", "step_2"), {})
                continue
            if program == "plan":
                plans[f"@{words[0].split()[1]}"] = re.sub(r"max_steps = \d+", "max_steps = 1", words[0])
                continue
            for name in plans.keys() & words:
                Path(name[1:]).write_text(plans[name])
            if program == "cd":
                monkeypatch.chdir(words[0])
                continue
            is_new = words[0] not in COMMANDS or words[0] == "sweep" or not plans.keys().isdisjoint(words)
            if is_new or words[0] == "stage":
                # A command that shortens its run still leaves a step for the next one.
                words += [*small, *flags, "--max-steps", 1 if "--max-steps" in words else 2]
            if is_new:
                words += ["--model-name", tiny_model, *["--seeds", 1] * (words[0] == "sweep")]
            result = rl(*words)
            result.succeeded()
            printed += result.output
        return printed

    return follow


@pytest.mark.parametrize("page", ["README.md", "docs/stages.md", "docs/data.md", "docs/rewards.md"])
def test_a_pages_commands_run_on_the_tiny_model(page, follow):
    follow(page)


def test_the_checkpoint_commands_run_on_the_tiny_model(follow):
    # `--step best` needs a held-out reward.
    follow("docs/checkpoints.md", "--eval.interval", 2)


def test_the_tutorial_prints_what_it_shows_and_resumes(follow):
    printed = follow("docs/tutorial.md")
    shown = re.findall(r"^```\n(?=\S)(.*?)^```", (ROOT / "docs/tutorial.md").read_text(), re.S | re.M)
    problems, grades, _training = shown
    assert problems in printed
    assert grades in printed
    assert "Resuming from step 1 " in printed
    assert "(steps 0 and 2)" in printed
    assert Path("demo/my-model/config.json").exists()
    assert "Stage 2 of 2" in printed and Path("words/model/config.json").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_the_paths_that_the_manual_names_exist():
    path = r"(?<![\w/.-])(?:src|tests|scripts|configs|examples)/[\w/.-]*\w"
    named = {found for page in PAGES for found in re.findall(path, page.read_text())}
    assert named
    assert [found for found in named if not (ROOT / found).exists()] == []


@pytest.mark.parametrize("algorithm", get_args(AlgorithmName))
def test_the_trainer_logs_the_metrics_that_are_listed_for_its_algorithm(algorithm, tiny_model):
    table = (ROOT / "docs/algorithms.md").read_text().partition("## Metrics")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \| (.*?) \|", table, re.M)
    listed = {
        key
        for keys, under in rows
        if under == "all" or algorithm in under.split(", ")
        for key in re.findall(r"`(.*?)`", keys)
    }
    with_kl = {"loss": {"kl_coef": 0.01}} if algorithm in ("grpo", "rloo", "distill") else {}
    teacher = {"teacher": {"name": str(tiny_model)}} if algorithm == "distill" else {}
    trainer = make_trainer(tiny_model, algorithm=algorithm, **with_kl, **teacher)
    assert set(trainer.step(make_pairs(), 1)) == listed


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_list_of_keys_is_current(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    script = runpy.run_path(ROOT / "scripts" / "config_docs.py")
    assert script["PAGE"].read_text() == script["current_page"](), "Run scripts/config_docs.py."
