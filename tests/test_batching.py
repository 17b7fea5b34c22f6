import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from megarl.batching.packing import pack, unpack
from megarl.batching.plan import Flops, plan_step, summarise
from megarl.config.kernels import KernelsConfig
from megarl.config.parallel import ParallelConfig
from megarl.model.attention import tree_attention
from megarl.platform.stack import choose_stack
from megarl.records import Draw, Sample, Task

CPU = torch.device("cpu")
ATTEND = choose_stack(KernelsConfig(), CPU, torch.float32).attend
# Few ids, so that sequences often share a prefix, contain each other or are equal.
token_lists = st.lists(st.integers(0, 2), min_size=1, max_size=6)
group_lists = st.lists(
    st.tuples(token_lists, st.lists(token_lists, min_size=1, max_size=5)), min_size=1, max_size=5
)


@st.composite
def samples(draw):
    ids = np.array([0, *draw(token_lists)], np.int32)
    mask = np.array([False, *draw(st.lists(st.booleans(), min_size=len(ids) - 1, max_size=len(ids) - 1))])
    places = np.flatnonzero(mask)
    known = {"sampler_logprobs": places, "advantages": np.full(len(places), draw(st.integers(-9, 9)))}
    return Sample(0, ids, mask, known)


def sample_of(group, prompt, completion):
    return Sample.of(Draw(group, Task(group, "", "", prompt, {}), 0), completion)


def prefixes(sequences):
    return {tuple(sequence[:end]) for sequence in sequences for end in range(1, len(sequence))}


def histories(batch):
    """The ids that each packed place attends to, itself included."""
    segments = batch.segments
    branches = zip(segments.key_index.split(segments.key_lengths), segments.query_lengths, strict=True)
    return [
        tuple(batch.ids[keys[:end]].tolist())
        for keys, queries in branches
        for end in range(len(keys) - queries + 1, len(keys) + 1)
    ]


@given(st.lists(samples(), min_size=1, max_size=8))
def test_each_distinct_prefix_is_packed_once_and_predicts_its_targets(samples):
    batch = pack(samples, CPU)
    seen = histories(batch)
    assert sorted(seen) == sorted(prefixes(sample.ids.tolist() for sample in samples))
    assert batch.positions.tolist() == [len(history) - 1 for history in seen]
    targets, per_token = batch.targets, batch.per_token
    columns = (
        targets.places[targets.rows],
        targets.ids,
        per_token["advantages"],
        per_token["sampler_logprobs"],
    )
    packed = [
        (seen[place], *rest) for place, *rest in zip(*(column.tolist() for column in columns), strict=True)
    ]
    expected = [
        (tuple(sample.ids[:end].tolist()), sample.ids[end], sample.per_token["advantages"][0], end)
        for sample in samples
        for end in np.flatnonzero(sample.loss_mask)
    ]
    assert sorted(packed) == sorted(expected)
    for sample, back in zip(samples, unpack(batch, {"ids": targets.ids}), strict=False):
        assert back["ids"].tolist() == sample.ids[sample.loss_mask].tolist()


@given(st.lists(samples(), min_size=1, max_size=8))
def test_tree_attention_is_causal_attention_on_each_sequence(samples):
    batch, generator = pack(samples, CPU), torch.Generator().manual_seed(0)
    inputs = [
        torch.randn(len(batch.ids), heads, 8, generator=generator, requires_grad=True) for heads in (4, 2, 2)
    ]
    out = tree_attention(*inputs, batch.segments, ATTEND)
    place_of = {history: place for place, history in enumerate(histories(batch))}
    for sample in samples:
        path = [place_of[tuple(sample.ids[:end].tolist())] for end in range(1, len(sample.ids))]
        alone = (tensor[path].transpose(0, 1) for tensor in inputs)
        expected = F.scaled_dot_product_attention(*alone, is_causal=True, enable_gqa=True).transpose(0, 1)
        torch.testing.assert_close(out[path], expected)
        grads = (
            torch.autograd.grad(each.square().sum(), inputs, retain_graph=True)
            for each in (out[path], expected)
        )
        torch.testing.assert_close(*grads)


def test_attention_does_not_keep_a_prompts_keys_once_per_branch():
    batch = pack([sample_of(0, [1] * 500, [2 + index, 0]) for index in range(64)], CPU)
    inputs = [torch.randn(len(batch.ids), 1, 64, requires_grad=True) for _ in range(3)]
    with torch.profiler.profile(profile_memory=True) as profile:
        out = tree_attention(*inputs, batch.segments, ATTEND)
    kept = sum(event.self_cpu_memory_usage for event in profile.events())
    assert out.nbytes <= kept < 5 * out.nbytes  # the copies would be over 100 times its size


@given(group_lists, st.integers(1, 4), st.integers(1, 3), st.integers(1, 40), st.booleans(), st.booleans())
def test_the_plan_keeps_its_promises(groups, replicas, stages, budget, interleaved, experts):
    interleave = 1 + (interleaved and stages > 1)
    layout = ParallelConfig(
        pipeline=stages, interleave=interleave, expert=1 + experts, micro_batch_tokens=budget
    )
    held = [sample_of(number, prompt, ids) for number, (prompt, group) in enumerate(groups) for ids in group]
    summaries = summarise(held)
    held = [held[place] for place in summaries]
    plan = plan_step(list(summaries.values()), Flops(9, 1, 3), replicas, layout)
    assert interleave == 1 or all(len(batches) % stages == 0 and len(batches) > stages for batches in plan)
    assert not experts or len(set(map(len, plan))) == 1
    batches = [batch for replica in plan for batch in replica]
    assert len(plan) == replicas and all(plan)
    assert sorted(index for batch in batches for index in batch) == list(range(len(held)))

    def tokens(members):
        return len(prefixes(held[index].ids.tolist() for index in members))

    for batch in filter(None, batches):
        assert tokens(batch) <= max(budget, *(tokens([index]) for index in batch))
    for number in range(len(groups)):
        members = {index for index, sample in enumerate(held) if sample.group == number}
        assert tokens(members) > budget or any(members <= set(batch) for batch in batches)


def test_micro_batches_stay_near_what_is_enough_and_a_long_prompt_is_not_repeated():
    samples = [sample_of(group, [group] * 10, [last] * 9) for group in range(3) for last in (1, 2)]
    summaries = list(summarise(samples).values())
    assert plan_step(summaries, Flops(1, 0, 0), 1, ParallelConfig()) == [[[0, 1, 2, 3, 4, 5]]]
    assert plan_step(summaries, Flops(1, 0, 0), 1, ParallelConfig(), enough=20) == [[[0, 1], [2, 3], [4, 5]]]


def test_a_group_past_what_is_enough_is_split_only_if_its_prompt_is_short():
    def plan(prompt):
        samples = [sample_of(0, [0] * prompt, [first] * 51) for first in range(1, 5)]
        return plan_step(list(summarise(samples).values()), Flops(1, 0, 0), 1, ParallelConfig(), enough=100)

    assert plan(prompt=5) == [[[0, 1], [2, 3]]]
    assert plan(prompt=50) == [[[0, 1, 2, 3]]]


def test_replicas_are_balanced_by_cost_and_not_by_count():
    summaries = summarise(
        [sample_of(number, [1] * length, [2]) for number, length in enumerate([30, 10, 10, 10])]
    )
    assert plan_step(list(summaries.values()), Flops(1, 0, 0), 2, ParallelConfig()) == [[[0]], [[1, 2, 3]]]
