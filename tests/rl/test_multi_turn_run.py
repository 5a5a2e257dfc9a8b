import json

from rl.cli import main

GAME = """
import rl

class Dice(rl.Environment):
    max_turns = 3

    def dataset(self):
        return [{"prompt": str(number)} for number in range(9)]

    def eval_dataset(self):
        return [{"prompt": "x"}, {"prompt": "y"}]

    def respond(self, episode):
        episode.state["total"] = episode.state.get("total", 0) + sum(episode.completion_ids) % 7
        return str(episode.rng.randrange(100))

    def score(self, episode):
        return episode.state["total"]

def load_environment():
    return Dice()
"""


def test_an_evaluated_and_resumed_game_ends_with_the_weights_of_a_plain_run(tiny_model, tmp_path, capsys):
    (tmp_path / "dice.py").write_text(GAME)
    environments = [{"id": str(tmp_path / "dice.py")}, {"id": "reverse-text"}]
    common = ["--model-name", str(tiny_model), "--orchestrator.environment", json.dumps(environments)]
    common += ["--orchestrator.batch-size", "8", "--orchestrator.rollouts-per-example", "4"]
    common += ["--orchestrator.sampling.max-tokens", "3", "--trainer.optim.lr", "1e-3"]
    plain, twin = tmp_path / "plain", tmp_path / "twin"
    assert main([*common, "--output-dir", str(plain), "--max-steps", "4"]) == 0
    common += ["--output-dir", str(twin), "--ckpt", "--eval.interval", "1", "--eval.num-examples", "2"]
    assert main([*common, "--max-steps", "2"]) == 0
    assert main([*common, "--max-steps", "4", "--ckpt.resume-step", "latest"]) == 0

    start, *ends = (
        (each / "model.safetensors").read_bytes() for each in (tiny_model, plain / "model", twin / "model")
    )
    assert start != ends[0] and ends[0] == ends[1]

    capsys.readouterr()
    assert main(["eval", str(twin), "--json", "--trust-code"]) == 0
    again = json.loads(capsys.readouterr().out)
    last = json.loads((twin / "metrics.jsonl").read_text().splitlines()[-1])
    assert "eval/env/dice/reward/mean" in again
    assert again == {key: value for key, value in last.items() if key.startswith("eval/")}
