"""A small engine for where vLLM is absent. It holds a whole model, and samples one batch after another."""

import copy
import random
import re
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, TopKLogitsWarper, TopPLogitsWarper

from megarl.platform.kernels import fp32_logits, sample_rows
from megarl.records import Completion
from megarl.rollout.engine import Request, Workload
from megarl.weights.reshard import NamedTensors
from megarl.weights.source import SourceModel

_BATCH_TOKENS = 16384  # bounds the cache of keys and values, unless one sequence alone needs more


class _Row(NamedTuple):
    request: Request
    generator: random.Random
    ids: list[int]
    logprobs: list[float]


class TransformersEngine:
    def __init__(self, source: SourceModel, workload: Workload, device: torch.device) -> None:
        self._workload, self._device = workload, device
        with device:  # its weights come from the trainer
            self._model = AutoModelForCausalLM.from_config(
                copy.deepcopy(source.config), dtype=source.dtype
            ).eval()
        self._version = self.context_tokens = self.cached_tokens = 0
        self._waiting: deque[_Row] = deque()
        self._running: list[_Row] = []
        self._steps: Iterator[dict[int, Completion]] = iter(())

    def from_first_rank[T](self, message: T) -> T:
        return message

    @torch.no_grad()
    def step(self, requests: Sequence[Request]) -> dict[int, Completion]:
        self._waiting += [_Row(request, random.Random(request.seed), [], []) for request in requests]
        if self._waiting and not self._running:
            size = min(max(_BATCH_TOKENS // self._workload.max_length, 1), len(self._waiting))
            self._running = [self._waiting.popleft() for _ in range(size)]
            self._steps = self._run_batch()
        return next(self._steps, {})

    def interrupt(self) -> dict[int, Completion]:
        unfinished = {row.request.key: self._completion(row) for row in (*self._running, *self._waiting)}
        self._waiting, self._running, self._steps = deque(), [], iter(())
        return unfinished

    def _run_batch(self) -> Iterator[dict[int, Completion]]:
        # Each running request's row of the model's batch. At first, those with one context share it.
        contexts: dict[tuple[int, ...], int] = {}
        rows = [contexts.setdefault(tuple(row.request.context), len(contexts)) for row in self._running]
        self.context_tokens += (asked := sum(len(row.request.context) for row in self._running))
        self.cached_tokens += asked - sum(map(len, contexts))
        prompts = [torch.tensor(context, device=self._device) for context in contexts]
        inputs = pad_sequence(prompts, batch_first=True, padding_value=-1, padding_side="left")
        inputs, visible, cache = inputs.clamp(min=0), inputs >= 0, None
        while True:
            positions = (visible.cumsum(dim=1) - 1).clamp(min=0)[:, -inputs.shape[1] :]
            output = self._model.model(inputs, visible, positions, past_key_values=cache, use_cache=True)
            tokens, cache = self._sample(output.last_hidden_state[rows, -1]), output.past_key_values
            ended = {row.request.key: self._completion(row) for row in self._running if self._ending(row)}
            kept = [place for place, row in enumerate(self._running) if row.request.key not in ended]
            self._running, rows = [self._running[place] for place in kept], [rows[place] for place in kept]
            yield ended
            if not kept:
                return
            if rows != list(range(len(inputs))):
                cache.batch_select_indices(torch.tensor(rows, device=self._device))
            visible = torch.nn.functional.pad(visible[rows], (0, 1), value=True)
            inputs, rows = tokens[kept], list(range(len(kept)))

    def _sample(self, hidden: Tensor) -> Tensor:
        """Adds a token to each running request, and returns them as a column."""
        logits, sampling = fp32_logits(hidden, self._model.lm_head.weight), self._running[0].request.sampling
        logprobs = (logits / self._workload.temperature).log_softmax(-1)
        if sampling.temperature:
            scores = logprobs * (self._workload.temperature / sampling.temperature)
            scores = TopKLogitsWarper(sampling.top_k)(None, scores) if sampling.top_k else scores
            scores = TopPLogitsWarper(sampling.top_p)(None, scores) if sampling.top_p < 1 else scores
            draws = [row.generator.random() for row in self._running]
            tokens = sample_rows(scores, logits.new_tensor(draws, dtype=torch.float64))[:, None]
        else:
            tokens = logits.argmax(-1, keepdim=True)
        chosen = logprobs.gather(1, tokens)
        for row, (token,), (logprob,) in zip(self._running, tokens.tolist(), chosen.tolist(), strict=True):
            row.ids.append(token)
            row.logprobs.append(logprob)
        return tokens

    def _ending(self, row: _Row) -> str:
        if row.ids and row.ids[-1] in self._workload.stop_ids:
            return "stop"
        return "length" if len(row.ids) == row.request.sampling.max_new_tokens else ""

    def _completion(self, row: _Row) -> Completion:
        return Completion(row.ids, row.logprobs, [self._version] * len(row.ids), self._ending(row))

    def sleep(self) -> None:
        """Its keys and values are already gone, and its weights stay."""

    @torch.no_grad()
    def load_weights(self, weights: NamedTensors, version: int) -> None:
        for name, tensor in weights:
            self._home_of(name).copy_(tensor)
        self._version = version

    def _home_of(self, name: str) -> Tensor:
        """Checkpoints have tensors for each expert, and transformers one for all the experts of a layer."""
        if not (expert := re.fullmatch(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight", name)):
            return self._model.get_parameter(name)
        experts, number, kind = self._model.get_submodule(expert[1]), int(expert[2]), expert[3]
        return (
            experts.down_proj[number]
            if kind == "down"
            else experts.gate_up_proj[number].chunk(2)[kind == "up"]
        )

    def wake(self) -> None:
        """It takes memory as it goes."""
