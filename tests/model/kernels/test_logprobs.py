import pytest
import torch

from rl.model.kernels import logprobs
from rl.model.kernels.logprobs import Head, Targets
from rl.model.loading import load_model
from rl.model.scorer import Scorer
from rl.model.tree import build_tree
from rl.model.tree_support import largest_tree
from tests.support.samples import gradient_of, relative_error


@pytest.mark.parametrize("chunk_rows", [1, 2, 9])
@pytest.mark.parametrize(("scale", "cap"), [(1.0, None), (0.25, None), (3.0, 1.5)])
def test_the_chunked_backward_pass_matches_finite_differences(monkeypatch, chunk_rows, scale, cap):
    monkeypatch.setitem(logprobs.CHUNK_LOGITS, "cpu", 6 * chunk_rows)
    torch.manual_seed(0)
    head = Head(torch.nn.Linear(4, 6).double(), scale, cap)
    temperatures = torch.tensor([1.0, 0.5, 2.0], dtype=torch.float64)
    targets = Targets(temperatures, torch.tensor([2, 0, 0, 1, 0]), torch.tensor([5, 1, 1, 0, 3]))

    def score(states):
        scores = head.score(states, targets)
        return scores.logprobs, scores.entropies

    assert torch.autograd.gradcheck(score, torch.randn(3, 4, dtype=torch.float64, requires_grad=True))


def test_no_logits_are_kept_for_the_backward_pass():
    head, kept = Head(torch.nn.Linear(4, 1000)), []
    targets = Targets(torch.ones(50), torch.arange(50), torch.arange(50))
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()), lambda _: None):
        head.score(torch.ones(50, 4, requires_grad=True), targets)
    assert 0 < sum(kept) < 1000


def test_a_model_that_rules_tokens_out_computes_its_own_logits(tiny_model):
    def rule_out(module, inputs, output):
        output.logits = output.logits.index_fill(-1, torch.arange(100, 200), -torch.inf)

    model, plain = load_model(tiny_model, "cpu"), load_model(tiny_model, "cpu")
    model.register_forward_hook(rule_out)
    scorer = Scorer.of(model)
    assert scorer.head.linear is None
    assert largest_tree(scorer)
    tree = build_tree([(1, 2, 3), (1, 2, 4)])
    targets = Targets(torch.tensor([0.5]), torch.tensor([0]), torch.tensor([7]))
    scores = scorer.head.score(scorer.states(tree)[[tree.paths[1][-1]]], targets)
    (scores.logprobs + scores.entropies).sum().backward()

    logits = plain(torch.tensor([[1, 2, 4]])).logits[0, -1] / 0.5
    allowed = torch.distributions.Categorical(logits=torch.cat([logits[:100], logits[200:]]))
    (allowed.logits[7] + allowed.entropy()).backward()
    assert scores.logprobs.item() == pytest.approx(allowed.logits[7].item(), abs=1e-5)
    assert relative_error(gradient_of(model), gradient_of(plain)) < 1e-5
