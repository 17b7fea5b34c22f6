import random
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch

from megarl.batching.packing import Segments
from megarl.platform.attention_kernels import cpu_attention
from megarl.platform.vllm_cpu_attention import BLOCK_TOKENS, attend, write_cache
from tools.gpu.attention import plain_attention, random_inputs, there_and_back

BLOCKS, HEADS, KEY_HEADS, WIDTH = 400, 6, 2, 8


def attend_in_blocks(seed, placement):
    """Requests that share leading blocks, some decoding and some not, and the plain result for them."""
    generator, free = random.Random(seed), random.Random(placement).sample(range(BLOCKS), BLOCKS)
    order, tables, lengths, queries = iter(range(BLOCKS)), [], [], []
    for _ in range(generator.randint(1, 20)):
        earlier = generator.choice(tables)[:-1] if tables else []
        shared = earlier[: generator.randint(0, len(earlier))]
        own = generator.randint(1, 3 * BLOCK_TOKENS)
        tables.append(shared + [next(order) for _ in range(-(-own // BLOCK_TOKENS))])
        lengths.append(len(shared) * BLOCK_TOKENS + own)
        queries.append(generator.choice([1, generator.randint(1, own)]))
    torch.manual_seed(seed)
    key, value = torch.randn(2, BLOCKS, BLOCK_TOKENS, KEY_HEADS, WIDTH)
    cache = torch.empty(BLOCKS, KEY_HEADS, BLOCK_TOKENS, 2 * WIDTH)
    slots = (torch.tensor(free)[:, None] * BLOCK_TOKENS + torch.arange(BLOCK_TOKENS)).flatten()
    write_cache(None, None, key.flatten(0, 1), value.flatten(0, 1), cache, slots)
    placed = [torch.tensor([free[block] for block in table]) for table in tables]
    batch = SimpleNamespace(
        query_start_loc=torch.tensor([0, *accumulate(queries)]),
        seq_lens=torch.tensor(lengths),
        block_table=torch.nn.utils.rnn.pad_sequence(placed, batch_first=True),
    )
    query, backend = torch.randn(sum(queries), HEADS, WIDTH), SimpleNamespace(scale=WIDTH**-0.5)
    out = attend(backend, None, query, key[0], value[0], cache, batch, torch.full_like(query, torch.nan))
    histories = [
        torch.cat(
            [source[table].flatten(0, 1)[:length] for table, length in zip(tables, lengths, strict=True)]
        )
        for source in (key, value)
    ]
    return out, plain_attention(query, *histories, Segments(queries, lengths, None, None, None))


@pytest.mark.parametrize("seed", range(12))
def test_it_is_plain_attention_and_has_the_same_bits_wherever_the_blocks_lie(seed):
    out, expected = attend_in_blocks(seed, placement=0)
    torch.testing.assert_close(out, expected)
    assert torch.equal(out, attend_in_blocks(seed, placement=1)[0])


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (128, 128), (129, 129), (300, 301), (257, 1024)])
def test_suffix_attention_and_its_gradients_are_plain_attention(queries, keys):
    tensors, segments = random_inputs([(queries, keys)], torch.float64, torch.device("cpu"))
    expected = there_and_back(plain_attention, tensors, segments)
    with torch.inference_mode():
        cpu_attention(*tensors[:3], segments)
    torch.testing.assert_close(there_and_back(cpu_attention, tensors, segments), expected)
