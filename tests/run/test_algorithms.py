"""Every algorithm goes through the one command, and keeps the same promises."""

import json
import runpy
import shutil
import string
from pathlib import Path
from statistics import fmean

import pytest
import tomli
from safetensors.torch import load, save_file

from tests.support.models import ARCHITECTURES, build_model, build_tokenizer
from tests.support.runs import LETTERS, PLUGINS, Runner, assert_twins, read_rows, rl, write_config
from tests.support.server import running_server

ROOT = Path(__file__).parents[2]
SAMPLES = "--orchestrator.offline.data"
# A rollout has 24 tokens of prompt and 4 of answer, so this makes two windows of it.
WINDOWS = ["--trainer.max-seq-len", 16, "--trainer.burn-in-len", 14]
ILQL = [
    "--algorithm",
    "ilql",
    "--trainer.ilql",
    '{"target_rate": 0.9, "target_interval": 2, "beta": 8, "top_k": 4}',
]
PPO = ["--algorithm", "ppo", "--trainer.ppo", '{"epochs": 2, "minibatches": 2, "kl_target": 1}']
LORA = ["--trainer.lora.rank", 8, "--trainer.lora.alpha", 8]
LONGER = ["--max-steps", 25, "--ckpt.interval", 25, "--eval.interval", 25]
LOSS, ADVANTAGE = "--trainer.loss.type", "--orchestrator.advantage-type"
VARIANTS = {
    "grpo": ["--trainer.loss.entropy-coef", 0.001],
    "rloo": ["--algorithm", "rloo", "--trainer.loss.kl-coef", 0.01],
    "ppo": PPO,
    "ilql": ILQL,
    "sft": ["--algorithm", "sft"],
    "lora": [*LORA, "--trainer.loss.kl-coef", 0.01],
    "windows": WINDOWS,
    "replay with windows": [*WINDOWS, "--buffer.type", "replay", "--buffer.share", 0.5],
    "ppo with windows and lora": [*PPO, *WINDOWS, *LORA],
    "ilql with windows": [*ILQL, *WINDOWS],
    "dppo with maxrl": [LOSS, "dppo", ADVANTAGE, "maxrl", "--trainer.optim.eps", 1e-7],
    "sapo with an own advantage, a length penalty and a teacher": [
        *(LOSS, "sapo", ADVANTAGE, f"{PLUGINS / 'own_algorithms.py'}:shortest_first"),
        *("--orchestrator.length-penalty.coef", 0.1, "--trainer.teacher.coef", 0.1),
    ],
    "distill with a copy of its loss": [
        "--algorithm",
        "distill",
        LOSS,
        f"{ROOT}/examples/my_algorithm.py:loss",
    ],
    "dpo": ["--algorithm", "dpo"],
    "dpo from a file": ["--algorithm", "dpo", SAMPLES],
}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def decisive_server(tmp_path_factory):
    """A model and its server. LoRA leaves the output layer alone, and the usual one's logits are near 0."""
    folder = build_model(tmp_path_factory.mktemp("decisive"), tie_word_embeddings=False)
    weights = load((folder / "model.safetensors").read_bytes())
    weights["lm_head.weight"] = weights["lm_head.weight"] * 20
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with running_server(folder) as base_url:
        yield folder, base_url


@pytest.fixture
def samples(tmp_path):
    """Mostly digits, so that imitating them earns a quarter."""
    texts = [character * 4 for character in "a123" * 7]
    rows = [{"prompt": "say 1", "completion": text, "reward": sum(map(str.isalpha, text))} for text in texts]
    return write_rows(tmp_path / "samples.jsonl", rows)


@pytest.fixture
def offline(tiny_model, tmp_path):
    """Runs with no server, on a config that has no key for sampling."""
    config = tmp_path / "offline.toml"
    config.write_text(
        f"model.name = '{tiny_model}'\norchestrator.batch_size = 3\norchestrator.environment.id = '{LETTERS}'"
    )
    return Runner(config, tmp_path)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """A model that prefers letters, whatever it is asked."""
    sizes = {**ARCHITECTURES["llama"], "tie_word_embeddings": False}
    folder = build_model(tmp_path_factory.mktemp("teacher"), "phi", **sizes)
    weights = load((folder / "model.safetensors").read_bytes())
    weights["lm_head.bias"][build_tokenizer().encode(string.ascii_letters)] = 5.0
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture
def flags_of(samples, teacher):
    def flags(variant):
        given = VARIANTS[variant]
        if "distill" in given or "--trainer.teacher.coef" in given:
            return [*given, "--trainer.teacher.name", teacher]
        if SAMPLES in given:
            rows = [{"prompt": f"say {n}", "chosen": "abcd", "rejected": f"{n}-{n}!"} for n in range(10)]
            return [*given, write_rows(samples, rows), "--orchestrator.rollouts-per-example", 8]
        if "ilql" in given or "sft" in given:
            given = [*given, "--orchestrator.rollouts-per-example", 8, "--orchestrator.batch-size", 24]
        return [*given, SAMPLES, samples] if "ilql" in given else given

    return flags


@pytest.mark.any_device
@pytest.mark.parametrize("variant", VARIANTS)
def test_it_learns_saves_on_time_and_resumes_as_its_twin(runner_for, decisive_server, flags_of, variant):
    model, base_url = decisive_server
    run, flags = runner_for(base_url), ["--model-name", model]
    flags += [*flags_of(variant), "--max-steps", 10, "--ckpt.interval", 3, "--trainer.optim.lr", 0.01]
    flags += ["--eval.interval", 10, "--eval.rollouts-per-example", 6]
    twin = run("twin", *flags).succeeded()
    assert twin.saved_steps == [3, 6, 9, 10]

    resumed = run.resume("resumed", twin, 6, *flags)
    assert_twins(resumed.folder, twin.folder, 10)

    learned = run("twin", *flags, "--ckpt.resume-step", 10, *LONGER)
    before, *_, after = (row["eval/reward/mean"] for row in learned.succeeded().metrics if "time/eval" in row)
    print(f"{variant}: held-out reward {before:.2f} -> {after:.2f}")
    assert after > before + 0.3


@pytest.mark.parametrize(
    ("architecture", "sizes"), [("mamba", {}), ("rwkv", {"hidden_size": 32, "num_hidden_layers": 2})]
)
def test_a_recurrent_model_samples_as_the_trainer_scores_and_trains_in_windows(
    tmp_path, monkeypatch, architecture, sizes
):
    model = build_model(tmp_path / "start", architecture, **sizes)
    monkeypatch.setenv("RL_SERVER_TOKEN", "test-token")
    with running_server(model) as base_url:
        run = Runner(write_config(tmp_path / "run.toml", model, base_url), tmp_path)
        whole = run("whole", "--max-steps", 2, "--async-level", 0).succeeded()
        windowed = run(
            "windowed", "--max-steps", 2, "--async-level", 0, "--trainer.max-seq-len", 4
        ).succeeded()
    assert all(row["grad_norm"] > 0 and row["mismatch_kl"] < 1e-8 for row in whole.metrics)
    assert all(row["grad_norm"] > 0 and row["mismatch_kl"] > 1e-8 for row in windowed.metrics)


def test_ilql_finds_short_paths_from_random_walks(tmp_path, monkeypatch):
    example, configs = ROOT / "examples/random_walks.py", ROOT / "configs/ilql"
    assert runpy.run_path(str(example))["prepare"](tmp_path / "random_walks") < 0.5
    monkeypatch.chdir(tmp_path)
    files = ["--trainer", f"@{configs / 'train.toml'}", "--orchestrator", f"@{configs / 'orch.toml'}"]
    rl(*files, "--orchestrator.environment.id", example, "--no-eval", "--ckpt.interval", 200).succeeded()
    rl("ckpt", "export", "outputs", "exported").succeeded()

    def optimality(model, beta=None):
        samples = tmp_path / f"{beta}.jsonl"
        task = ["--orchestrator.environment.id", example, "--eval.rollouts-per-example", 5]
        with running_server(tmp_path / model, ilql_beta=beta) as base_url:
            rl(
                "eval", "--base-url", base_url, *task, "--eval.max-tokens", 10, "--samples", samples
            ).succeeded()
        return fmean(row["reward"] for row in read_rows(samples))

    assert optimality("exported") >= 0.85
    assert optimality("outputs/model", beta=0) < 0.6


@pytest.mark.parametrize("adapter", [[], ["--trainer.lora"]])
def test_sft_starts_no_server_and_its_model_starts_an_rl_run(offline, run, monkeypatch, adapter):
    with monkeypatch.context() as patched:
        patched.delattr("rl.run.launch.start_serving")
        warm = offline("sft", "--algorithm", "sft", "--max-steps", 5, *adapter).succeeded()
    order = [row["problem_id"] for step in range(1, 6) for row in warm.rollouts(step)]
    epochs = [order[start : start + 5] for start in (0, 5, 10)]
    assert all(sorted(epoch) == ["p0", "p1", "p2", "p3", "p4"] for epoch in epochs)
    assert epochs[0] != epochs[1]
    run("rl", "--model-name", warm.folder / "model", "--max-steps", 1, *adapter).succeeded()


def test_sft_takes_each_problems_best_rollout_from_a_run_and_ilql_takes_all(run, offline):
    sampled = run("sampled", "--max-steps", 3).succeeded()
    rows = [row for step in (1, 2, 3) for row in sampled.rollouts(step)]
    flags = [SAMPLES, sampled.folder, "--max-steps", 1]
    best = offline("sft", "--algorithm", "sft", *flags, "--orchestrator.batch-size", 5).succeeded()
    assert {row["problem_id"]: row["reward"] for row in best.rollouts(1)} == {
        row["problem_id"]: row["reward"] for row in sorted(rows, key=lambda row: row["reward"])
    }
    every = offline("ilql", "--algorithm", "ilql", *flags, "--orchestrator.batch-size", 24).succeeded()
    assert sorted(row["completion"] for row in every.rollouts(1)) == sorted(row["completion"] for row in rows)
    returns = [row["advantage"] for row in every.rollouts(1)]
    assert (fmean(returns), fmean(value**2 for value in returns)) == pytest.approx((0, 1), abs=1e-6)

    other = offline("other", "--algorithm", "sft", *flags, "--orchestrator.environment.id", "reverse-text")
    assert (other.status, "give the environment of the run" in other.output) == (2, True)


def test_a_resume_has_its_examples_from_the_checkpoint_unless_it_skips_them(offline, samples):
    flags = ["--algorithm", "sft", SAMPLES, samples, "--ckpt"]
    offline("run", *flags, "--max-steps", 1).succeeded()
    write_rows(samples, [{"prompt": "new", "completion": "text"}])
    flags += ["--ckpt.resume-step", "latest"]
    assert offline("run", *flags, "--max-steps", 2).succeeded().rollouts(2)[0]["prompt"] == "say 1"
    shorter = offline("run", *flags, "--max-steps", 3, "--orchestrator.seq-len", 99)
    assert (shorter.status, "--ckpt.skip-buffer" in shorter.output) == (2, True)
    assert offline("run", *flags, "--max-steps", 3, "--ckpt.skip-buffer").rollouts(3)[0]["prompt"] == "new"


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--trainer.ppo.epochs", 2], "trainer.ppo"),
        (["--algorithm", "ppo", "--trainer.ilql.tau", 0.9], "trainer.ilql"),
        ([SAMPLES, "samples.jsonl"], "orchestrator.offline"),
        (["--algorithm", "rloo", "--orchestrator.advantage-type", "grpo"], "advantage_type"),
        (["--algorithm", "ppo", "--trainer.loss.kl-coef", 0.1], "trainer.loss.kl_coef"),
        (["--algorithm", "ppo", "--trainer.loss.type", "gspo"], "trainer.loss.type"),
        (["--algorithm", "sft", "--trainer.loss.entropy-coef", 0.1], "trainer.loss.entropy_coef"),
        (["--algorithm", "sft", "--buffer.type", "adaptive"], "orchestrator.buffer.type"),
        (["--algorithm", "sft", "--async-level", 2], "async_level"),
        (["--algorithm", "sft", "--inference.threads", 1], "inference.threads"),
        (["--algorithm", "ilql"], SAMPLES),
        (["--algorithm", "sft", SAMPLES, "outputs/rollouts"], "another --output-dir"),
    ],
)
def test_a_key_that_the_algorithm_would_ignore_is_refused(flags, named):
    result = rl("--model-name", "any", "--dry-run", *flags)
    assert (result.status, named in result.output) == (2, True), result.output


def test_a_resume_changes_the_algorithm_only_where_that_can_work(run):
    first = run("run", "--algorithm", "rloo", "--max-steps", 1, "--ckpt", "--async-level", 0).succeeded()
    saved = tomli.loads((first.folder / "config.toml").read_text())
    assert "advantage_type" not in saved["orchestrator"] and "norm_type" not in saved["trainer"]["loss"]
    resume = ["--max-steps", 2, "--ckpt.resume-step", 1]
    for change in (["--algorithm", "ppo"], ["--algorithm", "sft"], ["--trainer.lora"]):
        refused = run("run", *resume, *change)
        assert (refused.status, "Start a new run" in refused.output) == (2, True)
    second = run("run", *resume, "--algorithm", "grpo").succeeded()
    largest = [max(abs(row["advantage"]) for row in second.rollouts(step)) for step in (1, 2)]
    assert largest[0] < 0.8 < largest[1]


@pytest.mark.parametrize("flags", [["--algorithm", "ppo"], ["--trainer.lora"]])
def test_a_resume_that_needs_the_starting_model_says_so(run, tiny_model, flags):
    start = shutil.copytree(tiny_model, run.root / "start")
    flags = [*flags, "--model-name", start, "--ckpt", "--async-level", 0]
    run("run", *flags, "--max-steps", 1).succeeded()
    shutil.rmtree(start)
    refused = run("run", *flags, "--max-steps", 2, "--ckpt.resume-step", 1)
    assert (refused.status, "needs the starting model" in refused.output) == (2, True)


def test_ilql_is_not_evaluated_on_a_server_that_ignores_its_heads(run, flags_of):
    refused = run("run", *flags_of("ilql"), "--eval", "--orchestrator.client.server-type", "vllm")
    assert (refused.status, "cannot decode with ILQL's heads" in refused.output) == (2, True), refused.output
