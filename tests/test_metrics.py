"""The figures of a step that are more than a sum, the guard on one of them, and the sample groups."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megarl.algorithms.batch import Batch
from megarl.algorithms.losses import Loss
from megarl.batching.packing import pack
from megarl.batching.plan import Flops
from megarl.config.algorithm import AlgorithmConfig
from megarl.config.schema import RunConfig
from megarl.records import Draw, Group, Rollout, Sample, Task
from megarl.sandbox.jobs import Jobs
from megarl.sandbox.suite import Suite
from megarl.sandbox.verdict import Status, Verdict
from megarl.tracking.mismatch import MismatchGuard
from megarl.tracking.rates import forward_cost
from megarl.tracking.samples import MOST_CHARACTERS, MOST_ROLLOUTS, sample_groups
from megarl.tracking.tally import Tally

ALONE = SimpleNamespace(gather=lambda message: [message], gather_on_first=lambda message: [message])
CPU = torch.device("cpu")


def group(number, rewards, text="", prompt="p"):
    rollouts = [Rollout([4], [-1.0], [0], "stop", text, reward) for reward in rewards]
    return Group(Draw(number, Task(number, "rows", prompt, [1], {}), 0), rollouts)


def loss_metrics(logprobs, known, **settings):
    tally = Tally()
    Loss(AlgorithmConfig(**settings), 0.0)(SimpleNamespace(logprobs=logprobs), known, tally).backward()
    return Tally.merge([tally.settled()])


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=6), max_size=5))
def test_flops_count_each_distinct_prefix_once(completions):
    draw = Draw(0, Task(0, "", "", [5, 6, 7], {}), 0)
    samples = [Sample.of(draw, ids) for ids in completions]
    prefixes = {tuple(sample.ids[:end]) for sample in samples for end in range(1, len(sample.ids))}
    expected = sum(1 + 10**3 * len(prefix) + 10**6 * (len(prefix) >= 3) for prefix in prefixes)
    assert forward_cost([pack(samples, CPU)], Flops(1, 10**3, 10**6)) == expected


@pytest.mark.parametrize("policy_loss", ["clip", "sequence_clip"])
def test_the_clip_rate_is_the_share_of_tokens_that_lose_their_gradient(policy_loss):
    logprobs, generator = torch.zeros(40, requires_grad=True), torch.Generator().manual_seed(0)
    old, advantages = torch.randn(2, 40, generator=generator)
    known = {"old_logprobs": old, "sampler_logprobs": old, "weights": torch.ones(40)}
    known |= {"advantages": advantages[:20].repeat_interleave(2), "sample": torch.arange(40) // 2}
    metrics = loss_metrics(logprobs, known, policy_loss=policy_loss)
    assert 0 < metrics["clip_rate"] == int((logprobs.grad == 0).sum()) / 40
    assert metrics["mismatch/logprob_abs_mean"] == 0  # how far later updates have moved is no mismatch


@pytest.mark.parametrize(("versions", "expected"), [([3, 3, 3], 3.5), ([2, 3, 3], 0.75), ([1, 2, 2], 0)])
def test_stale_tokens_are_no_mismatch(versions, expected):
    batch, draw = Batch(ALONE, None, 3, 9), group(0, []).draw
    batch.extend([Group(draw, [Rollout([4, 5, 6], [-9.0, -1.0, -0.5], versions, "stop", reward=1)])])
    (sample,) = [entry.sample for entry in batch.entries]
    sample.per_token.update(weights=np.ones(3), advantages=np.ones(3))
    metrics = loss_metrics(torch.zeros(3, requires_grad=True), pack([sample], CPU).per_token)
    assert metrics["mismatch/logprob_abs_mean"] == expected


@pytest.mark.parametrize(
    ("gaps", "settings", "stops_at"),
    [
        ([0.07] * 50, {}, None),
        ([0.4] * 9, {}, 5),
        ([9, 9, 9, 9, 0.02] * 3, {}, None),
        ([9, 0, float("nan"), 9], {"mismatch_steps": 2}, 4),
        ([9] * 9, {"max_mismatch": None}, None),
    ],
)
def test_only_a_sustained_gap_stops_a_run(gaps, settings, stops_at):
    guard = MismatchGuard(RunConfig(**settings))
    complaints = [guard.complaint(gap) for gap in gaps]
    assert next((step for step, complaint in enumerate(complaints, 1) if complaint), None) == stops_at


def test_a_resume_goes_on_counting_steps_with_a_gap():
    for earlier, is_repeat in [([9] * 4, False), ([9] * 5, True), ([9] * 5 + [0.1, None] + [9] * 4, False)]:
        guard = MismatchGuard(RunConfig(), earlier)
        assert guard.complaint(9) and guard.has_complained_before == is_repeat


def test_a_peak_is_the_largest_of_any_rank():
    tallies = [Tally(), Tally()]
    for rank, value in [(0, 2), (1, 5), (1, 3)]:
        tallies[rank].peak("memory", value)
    assert Tally.merge(tallies)["memory"] == 5


def test_a_program_that_is_waiting_or_graded_is_a_hit():
    jobs, suite = Jobs(), Suite.stdio([("", "1")])
    for program in ("a", "a", "b", None):
        jobs.add(program, suite, False)
    jobs.settle(jobs.take(True, 0), Verdict(Status.PASSED))
    jobs.add("a", suite, False)
    assert (jobs.take_hits(), jobs.take_hits()) == (2, 0)


def test_sample_groups_prefer_rewards_that_differ_and_are_bounded():
    chat, text = [{"role": "user", "content": "hello"}], f"start{'x' * 10**6}end"
    groups = [group(0, [1, 1, None]), group(1, [0, 0]), group(2, [0] * 50 + [1] + [0] * 50, text, chat)]
    mixed, flat = sample_groups(groups, 2, ALONE)
    assert (mixed["task"], mixed["prompt"], flat["task"]) == (2, "user: hello", 0)
    assert [rollout["reward"] for rollout in mixed["rollouts"]] == [0] * (MOST_ROLLOUTS - 1) + [1]
    kept = mixed["rollouts"][0]["text"]
    assert kept.startswith("start") and kept.endswith("end") and len(kept) < MOST_CHARACTERS + 50
    assert sample_groups(groups, 0, ALONE) == []
