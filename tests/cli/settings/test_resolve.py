import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tomli

from rl.cli.settings.resolve import resolve_settings
from rl.cli.settings.schema import Shape, walk
from rl.core.config import flag_name
from rl.run.config import RunConfig
from tests.support.runs import rl

CONFIGS = Path(__file__).parents[3] / "configs"
FILES = ["--trainer", "@train.toml", "--orchestrator", "@orch.toml"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.toml").write_text('max_steps = 7\n[model]\nname = "m"\n[optim]\nlr = 0.1\nmax_norm = 3\n')
    Path("orch.toml").write_text('batch_size = 16\n[buffer]\ntype = "difficulty-pool"\neasy_border = 0.7\n')


def config(*flags):
    return resolve_settings([*FILES, *flags]).config


def test_flags_beat_variables_which_beat_files_and_siblings_stay(monkeypatch):
    monkeypatch.setenv("RL_TRAINER__OPTIM__LR", "0.2")
    monkeypatch.setenv("RL_TRAINER__OPTIM__WEIGHT_DECAY", "0.3")
    monkeypatch.setenv("RL_MODEL__REVISION", "123")
    monkeypatch.setenv("RL_MAX_STEPS", "9")
    found = config("--trainer.optim.lr=0.4")
    assert (found.trainer.optim.lr, found.trainer.optim.weight_decay, found.trainer.optim.max_norm) == (
        0.4,
        0.3,
        3,
    )
    assert (found.max_steps, found.model.revision) == (9, "123")


def test_repeated_files_merge_deeply_in_either_form():
    Path("more.toml").write_text("max_steps = 8\n[optim]\nlr = 0.5\n")
    found = config("--trainer", "@", "more.toml")
    assert (found.max_steps, found.trainer.optim.lr, found.trainer.optim.max_norm) == (8, 0.5, 3)


def test_a_json_table_merges_over_the_files():
    optim = config("--trainer.optim", '{"weight_decay": 0.5}').trainer.optim
    assert (optim.lr, optim.weight_decay) == (0.1, 0.5)


def test_files_that_disagree_on_a_shared_setting_need_a_flag():
    Path("orch.toml").write_text("max_steps = 8\n")
    refused = rl(*FILES, "--dry-run")
    assert refused.status == 2
    assert "7 in train.toml but 8 in orch.toml" in refused.output
    assert config("--max-steps", "9").max_steps == config("--orchestrator.max-steps", "9").max_steps == 9


@pytest.mark.parametrize("flags", [["--ckpt"], ["--ckpt.keep", "2"], ["--trainer.ckpt.interval", "50"]])
def test_any_mention_of_ckpt_turns_checkpoints_on(flags):
    assert config().ckpt is None
    assert config(*flags).ckpt.interval == 50


def test_a_file_after_a_bare_switch_is_the_runs():
    Path("run.toml").write_text("seed = 4\n")
    found = config("--ckpt", "@run.toml")
    assert (found.seed, found.ckpt.interval) == (4, 50)


def test_an_empty_ckpt_table_turns_checkpoints_on_and_a_flag_turns_them_off():
    Path("orch.toml").write_text("[ckpt]\n")
    assert config().ckpt is not None
    assert config("--no-ckpt").ckpt is None


def test_a_new_buffer_type_drops_the_old_types_keys_with_a_notice(caplog):
    buffer = config(
        "--buffer.min-reward", "0.3", "--buffer.type", "online-difficulty", "--no-buffer.from-scratch"
    )
    assert (buffer.orchestrator.buffer.min_reward, buffer.orchestrator.buffer.from_scratch) == (0.3, False)
    assert "dropped: easy_border" in caplog.text


def test_data_and_reward_switch_the_environment_and_drop_its_old_arguments(caplog):
    Path("orch.toml").write_text('[environment]\nid = "reverse-text"\nargs = {unit = "characters"}\n')
    environment = config("--data", "007", "--reward", "exact", "--reward", "g.py:f").orchestrator.environment
    assert (environment.id, environment.args.dataset_name, len(environment.args.reward)) == ("qa", "007", 2)
    assert "dropped: args.unit" in caplog.text


@pytest.mark.parametrize(
    ("rewards", "lost"),
    [(["number"], ["exact, g.py:f"]), (["exact", "number"], ["g.py:f"]), (["g.py:f", "exact", "math"], [])],
)
def test_a_reward_flag_names_once_what_it_replaces_of_a_files_reward(rewards, lost):
    arguments = 'dataset_name = "a/b"\nreward = [{type = "exact"}, "g.py:f"]'
    Path("orch.toml").write_text(f'[environment]\nid = "qa"\n[environment.args]\n{arguments}\n')
    flags = [word for reward in rewards for word in ("--reward", reward)]
    output = rl(*FILES, *flags, "--model-name", "./absent").output
    assert re.findall(r"--reward replaces the reward in orch.toml, .* graded: (.*)\. To", output) == lost


def test_a_dry_run_prints_only_toml_whatever_the_reward_prints_as_it_loads(capfd):
    from rl.cli import main

    Path("grade.py").write_text("print('[loading')\ndef score(completion):\n    return 1\n")
    assert main([*FILES, "--data", "org/name", "--reward", "grade.py:score", "--dry-run"]) == 0
    assert tomli.loads(capfd.readouterr().out)["max_steps"] == 7


@pytest.mark.parametrize(
    "folder", sorted(path.parent for path in CONFIGS.glob("*/train.toml")), ids=lambda p: p.name
)
def test_a_shipped_config_resolves_to_toml_that_loads_as_the_same_config(
    folder, capsys, monkeypatch, tmp_path
):
    from rl.cli import main

    monkeypatch.chdir(CONFIGS.parent)
    args = ["--trainer", f"@{folder / 'train.toml'}", "--orchestrator", f"@{folder / 'orch.toml'}"]
    assert main([*args, "--dry-run", "--output-dir", str(tmp_path / "out")]) == 0
    printed = capsys.readouterr().out
    assert {"trainer", "orchestrator"} <= tomli.loads(printed).keys()
    (tmp_path / "run.toml").write_text(printed)
    again = resolve_settings([f"@{tmp_path / 'run.toml'}"]).config
    assert again == resolve_settings([*args, "--output-dir", str(tmp_path / "out")]).config


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--trainer", "@absent.toml"], ["absent.toml"]),
        (["--trainer", "@broken.toml"], ["broken.toml", "not valid TOML", "line 2"]),
        (
            ["--trainer", "@typo.toml"],
            ["typo.toml", "trainer.optim.weight_decy", "trainer.optim.weight_decay"],
        ),
        (["--trainer", "@misplaced.toml"], ["misplaced.toml", "orchestrator.batch_size"]),
        (["--trainer", "train.toml"], ["--trainer @train.toml"]),
        (["--max-step", "3"], ["--max-step", "--max-steps"]),
        (["--max-steps"], ["--max-steps needs a value"]),
        (["--max-steps", "many"], ["max_steps", "integer"]),
        (["--max-steps", "true"], ["max_steps", "number"]),
        (["--trainer.optim.lr", "nan"], ["trainer.optim.lr", "finite"]),
        (["--trainer.optim", "{lr: 1}"], ["--trainer.optim", "not valid JSON"]),
        (["--trainer.optim.type", "adam"], ["adamw, sgd"]),
        (["--buffer.min-reward", "0.1"], ["online-difficulty", "not of difficulty-pool"]),
        (["--buffer.type", "adaptve"], ["adaptive"]),
        (["--orchestrator.batch-size", "12"], ["batch_size (12)", "rollouts_per_example (8)"]),
        (["--orchestrator.sampling.top-p", "0.8"], ["top_p", "only 1"]),
        (["--ckpt.keep-best", "1"], ["[eval]"]),
        (["--ckpt.skip-buffer"], ["resume_step"]),
        (["--ckpt.skip-buffer", "--ckpt.resume-step", "auto"], ["every restart"]),
        (["--resume", "3"], ["--ckpt.resume-step"]),
        (["--trainer", '{"monitor": {"wandb": {}}}'], ["log.wandb"]),
        (["--data", "absent.jsonl", "--dry-run"], ["absent.jsonl"]),
        (["--data", "org/name", "--reward", "absent.py:grade", "--dry-run"], ["absent.py"]),
        (["--data", "org/name", "--reward", "exatc", "--dry-run"], ["'exatc'", "Did you mean exact?"]),
        (["--data", "org/name", "--reward", "grade.py:scroe", "--dry-run"], ["Did you mean score?"]),
        (["--ckpt.resume-step", "latest"], ["no checkpoint"]),
        (["--model-name", "./absent"], ["./absent"]),
    ],
)
def test_a_mistake_gets_one_message_and_changes_nothing(flags, words):
    Path("broken.toml").write_text("a = 1\n[optim\n")
    Path("grade.py").write_text("def score(completion):\n    return 1\n")
    Path("typo.toml").write_text("[optim]\nweight_decy = 1\n")
    Path("misplaced.toml").write_text("batch_size = 8\n")
    refused = rl(*FILES, *flags, *(["--dry-run"] if "adaptve" in flags else []))
    errors = [line for line in refused.output.splitlines() if not line.startswith("Note:")]
    assert (refused.status, len(errors)) == (2, 1), refused.output
    assert [word for word in words if word not in errors[0]] == [], errors[0]
    assert not Path("outputs").exists()


@pytest.mark.parametrize(
    "flags",
    [
        ["--orchestrator.client.base-url", "http://me:hunter2@127.0.0.1/v1"],
        ["--orchestrator.environment", json.dumps({"id": "e", "args": {"judges": [{"token": "hunter2"}]}})],
        ["--orchestrator.client.api-key-var", "hunter2"],
        ["--orchestrator.environment", json.dumps({"id": "e.py", "args": {"judge_api_key": "hunter2"}})],
    ],
)
def test_a_secret_is_refused_and_not_repeated(flags):
    refused = rl(*FILES, *flags, "--dry-run")
    assert refused.status == 2
    assert "hunter2" not in refused.output


def test_help_lists_every_key():
    shown = rl("--help").succeeded().output
    flags = {flag_name(key) for key, field in walk(RunConfig) if not Shape.of(field.annotation).variants}
    assert len(flags) > 80
    assert [flag for flag in flags if f"{flag} " not in shown and f"{flag}," not in shown] == []


def test_help_and_dry_run_load_nothing_heavy_and_are_not_shadowed_by_the_users_files():
    Path("trainer.py").write_text("raise SystemExit('shadowed')")
    script = f"""
import sys
from rl.cli import main
assert main(["--help"]) == 0 and main({[*FILES, "--dry-run"]!r}) == 0
sys.exit(" ".join({{"torch", "transformers", "datasets", "openai"}} & set(sys.modules)) or 0)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
