import shlex

from tests.support.runs import rl


def test_the_printed_commands_train_resume_and_report(tmp_path, monkeypatch, tiny_model, shared_server):
    monkeypatch.setenv("RL_SERVER_TOKEN", "test-token")
    monkeypatch.chdir(tmp_path)
    cd, train = map(shlex.split, rl("init", "my project").succeeded().output.splitlines()[-2:])
    monkeypatch.chdir(cd[1])
    small = ["--model-name", tiny_model, "--orchestrator.client.base-url", shared_server]
    small += ["--orchestrator.batch-size", 8, "--orchestrator.sampling.max-tokens", 3]
    rl(*train[1:], *small, "--max-steps", 1).succeeded()
    again = rl(*train[1:], *small, "--max-steps", 2).succeeded().output
    assert "Resuming from step 1" in again
    report, longer, stats, _serve = map(shlex.split, again.partition("Next:\n")[2].splitlines())
    rl(*report[1:]).succeeded()
    rl(*stats[1:]).succeeded()
    assert "Finished at step 4." in rl(*longer[1:]).succeeded().output


def test_nothing_is_overwritten_or_half_written(tmp_path):
    (tmp_path / "reward.py").write_text("mine")
    result = rl("init", tmp_path)
    assert (result.status, "reward.py" in result.output) == (2, True)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"reward.py": "mine"}
    assert rl("init", tmp_path / "reward.py").status == 2


def test_a_relative_launcher_still_works_after_the_cd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RL_COMMAND", "scripts/rl")
    assert f"  {tmp_path}/scripts/rl --trainer" in rl("init", "project").output
