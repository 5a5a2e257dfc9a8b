import pytest

from rl.cli.settings.flags import parse_table
from rl.cli.settings.hints import _OTHER_NAMES
from rl.cli.settings.resolve import resolve_settings
from rl.cli.settings.schema import all_keys
from rl.core.config import flag_name
from rl.core.errors import UserError
from rl.run.config import RunConfig
from rl.server.config import EngineConfig


def refusal(*words):
    with pytest.raises(UserError) as caught:
        resolve_settings(["--model-name", "m", *words])
    return str(caught.value)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--trainer.loss.beta", "--trainer.loss.kl-coef"),
        ("--beta", "--trainer.loss.kl-coef"),
        ("--num-generations", "--orchestrator.rollouts-per-example"),
        ("--max_completion_length", "--orchestrator.sampling.max-tokens"),
        ("--epsilon", "--trainer.loss.epsilon-low"),
        ("--actor_rollout_ref.rollout.n", "--orchestrator.rollouts-per-example"),
        ("--actor_rollout_ref.rollout.val_kwargs.n", "--orchestrator.eval.rollouts-per-example"),
        ("--data.train_files", "--orchestrator.environment.args.dataset-name"),
        ("--reward.custom_reward_function.path", "--orchestrator.environment.args.reward"),
        ("actor_rollout_ref.actor.kl_loss_coef", "--trainer.loss.kl-coef"),
        ("+trainer.test_freq", "--orchestrator.eval.interval"),
        ("--ckpt.keep-last", "--ckpt.keep"),
        ("--trainer.model.lora.rank", "--trainer.lora.rank"),
        ("--orchestrator.max-off-policy-steps", "--orchestrator.buffer.max-age"),
        ("--trainer.optim.beta", "--trainer.optim.betas1"),
    ],
)
def test_another_tools_flag_leads_to_ours(theirs, ours):
    assert f"Here that is {ours}. " in refusal(f"{theirs}=1") + " "


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[trainer.loss]\nbeta = 0.1", "trainer.loss.beta. Here that is trainer.loss.kl_coef."),
        ("[actor_rollout_ref.rollout]\nn = 8", "rollout.n. Here that is orchestrator.rollouts_per_example."),
        ('[algorithm]\nadv_estimator = "grpo"', "algorithm.adv_estimator. Here that is algorithm."),
        ('[[orchestrator.env]]\nid = "a"', "orchestrator.env. Here that is orchestrator.environment."),
        ("[trainer.model.ac]\nfreq = 1", "Here that is trainer.activation_checkpointing."),
        ("top_k = 50", "whole distribution"),
    ],
)
def test_another_tools_key_in_a_file_leads_to_ours(tmp_path, text, message):
    (tmp_path / "run.toml").write_text(text)
    found = refusal(f"@{tmp_path / 'run.toml'}")
    assert "run.toml: unknown key" in found
    assert message in found


def test_another_tools_name_as_a_variable_leads_to_ours(monkeypatch, caplog):
    monkeypatch.setenv("RL_LEARNING_RATE", "1")
    resolve_settings(["--model-name", "m"])
    assert "Here that is RL_TRAINER__OPTIM__LR." in caplog.text


def test_every_listed_name_leads_to_a_key_that_exists():
    keys = all_keys(RunConfig)
    for ours, names, remark in _OTHER_NAMES:
        assert ours is None or tuple(ours.split(".")) in keys
        for name in names.split():
            found = refusal(f"--their_table.{name}=1")
            assert remark in found
            assert ours is None or f"Here that is {flag_name(ours.split('.'))}." in found


def test_a_command_is_not_pointed_to_a_flag_that_it_lacks():
    with pytest.raises(UserError) as caught:
        parse_table(EngineConfig, ["--num-generations", "1"])
    assert "orchestrator" not in str(caught.value)
