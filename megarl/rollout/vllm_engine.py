"""vLLM inside the trainer's process."""

import gc
import os
from collections.abc import Sequence
from typing import Any

import torch

from megarl.config.schema import RolloutConfig
from megarl.errors import UserError
from megarl.platform.vllm_options import prepare_vllm, route_in_fp32
from megarl.records import Completion
from megarl.rollout.engine import Request, Workload
from megarl.weights.reshard import NamedTensors
from megarl.weights.source import SourceModel


class VllmEngine:
    def __init__(
        self, config: RolloutConfig, source: SourceModel, workload: Workload, device: torch.device
    ) -> None:
        self._temperature, self._stop_ids = workload.temperature, sorted(workload.stop_ids)
        self._version = self.context_tokens = self.cached_tokens = 0
        os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
        # Else importing vLLM starts two compilers on every rank, for quantised kernels that are never used.
        os.environ["HUMMING_DISABLE_PARALLEL_BUILD"] = "1"
        model = source.config
        cached_values = 2 * model.num_hidden_layers * model.num_key_value_heads * model.head_dim
        device_options = prepare_vllm(
            device,
            config.gpu_memory_fraction,
            sequences=workload.sequences,
            max_length=workload.max_length,
            bytes_per_token=cached_values * source.dtype.itemsize,
        )
        if hasattr(model, "num_experts"):
            route_in_fp32(device)
        from vllm import LLM

        gc.freeze()  # vLLM collects garbage several times as it starts, and the imports are not garbage
        try:
            self._llm = LLM(
                str(source.folder),
                load_format="dummy",  # the weights come from the trainer
                skip_tokenizer_init=True,
                distributed_executor_backend="external_launcher",
                tensor_parallel_size=config.tensor_parallel,
                dtype=source.dtype,
                hf_overrides={"head_dtype": "float32"},
                logprobs_mode="raw_logprobs",
                generation_config="vllm",  # not the model's own top_p and the like
                max_model_len=workload.max_length,
                enable_prefix_caching=True,
                seed=0,  # its ranks must agree on one, though every request brings its own
                **device_options,
            )
        except ValueError as error:
            if "memory" not in str(error):
                raise
            raise UserError(
                f"vLLM has too little memory: {error}\nIn megarl, its share of a GPU is "
                "rollout.gpu_memory_fraction, and rollout.tensor_parallel spreads it over several."
            ) from None
        # The trainer's logprobs have the temperature and no truncation, and vLLM's have both or neither. So
        # the temperature goes into the model's own scale on its logits.
        for processor in self._llm.apply_model(lambda model: model.logits_processor):
            processor.scale /= workload.temperature

    def from_first_rank[T](self, message: T) -> T:
        from vllm.distributed import get_tp_group

        return get_tp_group().broadcast_object(message)

    def step(self, requests: Sequence[Request]) -> dict[int, Completion]:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        engine = self._llm.llm_engine
        for key, context, seed, sampling in requests:
            parameters = SamplingParams(
                seed=seed,
                temperature=sampling.temperature / self._temperature,
                top_p=sampling.top_p,
                top_k=sampling.top_k or 0,
                max_tokens=sampling.max_new_tokens,
                ignore_eos=True,  # the stop ids decide alone
                stop_token_ids=self._stop_ids,
                logprobs=0,
                flat_logprobs=True,
                detokenize=False,
                output_kind=RequestOutputKind.FINAL_ONLY,
            )
            engine.add_request(str(key), {"prompt_token_ids": context}, parameters)
        ended = {}
        for result in engine.step() if engine.has_unfinished_requests() else []:
            (output,) = result.outputs
            if (reason := output.finish_reason) not in ("stop", "length"):
                raise RuntimeError(f"vLLM ended a request with {reason!r}")
            self.context_tokens += len(result.prompt_token_ids)
            self.cached_tokens += result.num_cached_tokens
            ended[int(result.request_id)] = self._completion(output.token_ids, output.logprobs, reason)
        return ended

    def interrupt(self) -> dict[int, Completion]:
        # vLLM would report unfinished requests only by building an output for each at every step.
        engine = self._llm.llm_engine
        unfinished = {
            int(state.external_req_id): self._completion(
                state.detokenizer.output_token_ids, state.logprobs_processor.logprobs, ""
            )
            for state in engine.output_processor.request_states.values()
        }
        if unfinished:
            engine.abort_request(list(map(str, unfinished)))
            engine.step()  # takes in a batch that is still on the device, and frees the aborted requests
        return unfinished

    def _completion(self, ids: Sequence[int], logprobs: Any, finish_reason: str) -> Completion:
        # The sampled token's entry comes first at each position.
        own = [logprobs.logprobs[start] for start in logprobs.start_indices]
        return Completion(list(ids), own, [self._version] * len(ids), finish_reason)

    def sleep(self) -> None:
        self._llm.sleep(level=2)  # discards the weights, which are about to be out of date

    def load_weights(self, weights: NamedTensors, version: int) -> None:
        self._wake_up("weights")
        # One iterator for the whole model: a fused layer split over two calls would be left half empty.
        self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        self._version = version

    def wake(self) -> None:
        self._wake_up("kv_cache")
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept keys and values that were computed with the old weights")

    def _wake_up(self, part: str) -> None:
        torch.cuda.empty_cache()  # vLLM maps its memory itself, and cannot take what torch has cached
        self._llm.wake_up([part])
