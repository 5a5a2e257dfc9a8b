"""A teacher's term, against ordinary passes and autograd."""

from dataclasses import replace

import pytest
import torch

from rl.model.loading import load_model
from tests.support.models import build_model
from tests.support.runs import PLUGINS
from tests.support.samples import (
    gradient_of,
    make_batch,
    make_sample,
    make_trace,
    make_trainer,
    plain_scores,
    relative_error,
    train,
)

STILL = {"lr": 0.0, "max_norm": 0.0}


@pytest.mark.parametrize(
    ("algorithm", "coef", "architecture", "sizes"),
    [("distill", None, "qwen3", {"vocab_size": 300}), ("grpo", 0.3, "bloom", {"hidden_size": 16})],
    ids=["alone, with more padding", "beside a reward, without trees"],
)
def test_a_tokens_advantage_gains_the_teachers_lead(
    tiny_model, tmp_path, algorithm, coef, architecture, sizes
):
    folder = build_model(tmp_path, architecture, initializer_range=0.2, **sizes)
    samples = [replace(each, advantage=each.advantage if coef else 0.0) for each in make_batch()]
    plain, teacher, leads, scored = load_model(tiny_model, "cpu"), load_model(folder, "cpu"), [], []
    for sample in samples:
        own, theirs = (
            plain_scores(plain, sample.rollout)[0],
            plain_scores(teacher, sample.rollout)[0].detach(),
        )
        sampler = torch.cat([torch.tensor(t.logprobs)[list(t.trainable)] for t in sample.rollout.traces])
        leads.append(theirs - own.detach())
        weights = (own.detach() - sampler).exp().clamp(max=4) * (sample.advantage + (coef or 1) * leads[-1])
        (-(weights * own).sum() / 35).backward()
        scored.append(replace(sample, teacher_logprobs=tuple(theirs.tolist())))

    for place, batch in (({"name": str(folder)}, samples), ({"base_url": "http://127.0.0.1/v1"}, scored)):
        trainer = make_trainer(tiny_model, algorithm=algorithm, optim=STILL, teacher={**place, "coef": coef})
        metrics = train(trainer, batch)
        assert relative_error(gradient_of(trainer.model), gradient_of(plain)) < 1e-5
        assert metrics["teacher_kl"] == pytest.approx(-torch.cat(leads).mean().item(), abs=1e-5)
        assert metrics["tokens/trained"] == 35


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_student_has_nothing_to_learn_from_itself_at_any_temperature(tmp_path, dtype):
    folder = build_model(tmp_path, initializer_range=0.2)
    trainer = make_trainer(folder, algorithm="distill", dtype=dtype, teacher={"name": str(folder)})
    samples = [replace(each, advantage=0.0) for each in make_batch()]
    assert abs(train(trainer, samples)["teacher_kl"]) < (1e-6 if dtype == "float32" else 0.02)
    teacher = trainer._teacher.passes.policy.model
    assert {p.dtype for p in teacher.parameters() if p.dim() > 1} == {getattr(torch, dtype)}
    assert not any(p.requires_grad for p in teacher.parameters())


def test_an_id_from_the_students_padding_is_discouraged(tiny_model, tmp_path):
    student = build_model(tmp_path, vocab_size=300)
    trainer = make_trainer(
        student, algorithm="distill", optim={"lr": 0.01}, teacher={"name": str(tiny_model)}
    )
    sample = make_sample(make_trace((1, 2), (299, 3)), advantage=0.0)
    before = plain_scores(trainer.model, sample.rollout)[0][0]
    assert train(trainer, [sample])["skipped"] == 0
    assert plain_scores(trainer.model, sample.rollout)[0][0] < before - 0.1


def test_an_own_loss_gets_the_teachers_logprobs_and_its_advantages_stay_the_rewards(tiny_model, tmp_path):
    teacher = {"name": str(build_model(tmp_path, seed=1, initializer_range=0.2))}
    own = {"loss": {"type": f"{PLUGINS / 'own_algorithms.py'}:taught"}, "teacher": teacher}
    trainers = [
        make_trainer(tiny_model, optim=STILL, **keys) for keys in (own, {"teacher": {**teacher, "coef": 1}})
    ]
    for trainer in trainers:
        train(trainer, make_batch())
    assert relative_error(*(gradient_of(trainer.model) for trainer in trainers)) < 1e-6
