"""One rank's part of a Megatron model. Only this file knows that it is made of GPTModels."""

import re
from typing import Any

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from megarl.batching.packing import MicroBatch
from megarl.config.parallel import ParallelConfig
from megarl.model.attention import TreeParams
from megarl.model.layers import block_spec, plain_name, transformer_config
from megarl.model.rope import Turns, rope_frequencies
from megarl.platform.stack import Stack
from megarl.runtime.world import World
from megarl.weights.load import load_shards
from megarl.weights.source import SourceModel


class ShardedModel:
    """The pipeline stages that one rank holds, which are several if they are interleaved."""

    def __init__(
        self,
        source: SourceModel,
        parallel: ParallelConfig,
        world: World,
        stack: Stack,
        value_head: bool = False,
    ) -> None:
        self.config = transformer_config(source, parallel, stack)
        self.stages = [
            PackedGPT(self.config, source, chunk, parallel.interleave, world, stack, value_head)
            for chunk in range(parallel.interleave)
        ]
        self.last = self.stages[-1]  # has the heads, on the pipeline's last rank
        load_shards(self.shards(), source, world.tensor_group.rank(), parallel.tensor)
        world.barrier()  # ranks read at different speeds

    def shards(self) -> dict[str, Tensor]:
        return {name: shard for stage in self.stages for name, shard in stage.shards().items()}

    def parameters(self) -> list[Tensor]:
        return [parameter for stage in self.stages for parameter in stage.parameters()]


class PackedGPT(GPTModel):
    """One pipeline stage. It runs packed micro-batches up to the head, which is left to the caller."""

    def __init__(
        self,
        config: TransformerConfig,
        source: SourceModel,
        chunk: int,
        chunks: int,
        world: World,
        stack: Stack,
        value_head: bool,
    ) -> None:
        ranks, pipeline = world.tensor_group.size(), world.pipeline_group
        stage, virtual_stage = chunk * pipeline.size() + pipeline.rank(), chunk if chunks > 1 else None
        super().__init__(
            config,
            block_spec(config, virtual_stage, world, stack),
            vocab_size=-(-source.config.vocab_size // ranks) * ranks,
            max_sequence_length=source.config.max_position_embeddings,
            pre_process=stage == 0,
            post_process=stage == chunks * pipeline.size() - 1,
            share_embeddings_and_output_weights=source.config.tie_word_embeddings,
            position_embedding_type="none",  # TreeAttention applies RoPE
            vp_stage=virtual_stage,
        )
        self._world = world
        self.value_weight = None
        if value_head and self.post_process:
            # Whole on every rank of its stage. At zero it leaves the policy alone until it has learned.
            self.value_weight = torch.nn.Parameter(torch.zeros(1, config.hidden_size))
        self.to(world.device, source.dtype)
        self._rope_frequencies = rope_frequencies(source.config).to(world.device)  # FP32, so not a buffer

    def forward(self, batch: MicroBatch) -> Tensor:
        """The next stage's input, or on the last stage a hidden state for each of `targets.places`."""
        context = self._world.context_group
        ids, positions = (row.chunk(context.size())[context.rank()] for row in (batch.ids, batch.positions))
        embedded = self.embedding(ids[None], positions[None]) if self.pre_process else None
        turns = Turns.at(positions, self._rope_frequencies)
        tree = TreeParams(qkv_format="sbhd", segments=batch.segments, turns=turns)
        hidden = self.decoder(embedded, attention_mask=None, packed_seq_params=tree)
        if not self.post_process:
            return hidden
        # Every rank gets the whole row, and on the way back takes its own tokens' part of the whole gradient.
        for group in (self._world.tensor_group, context):
            hidden = gather_from_sequence_parallel_region(
                hidden, tensor_parallel_output_grad=False, group=group
            )
        return hidden.squeeze(1).index_select(0, batch.targets.places)

    def values(self, hidden: Tensor, batch: MicroBatch) -> dict[str, Tensor]:
        """With a value head, the FP32 value of the state before each target."""
        if self.value_weight is None:
            return {}
        weight = self.value_weight.float()
        # The context-parallel ranks all compute the whole gradient, and Megatron then sums theirs.
        weight = weight.detach() + (weight - weight.detach()) / self._world.context_group.size()
        return {"values": (hidden.float() @ weight.T)[batch.targets.rows, 0]}

    @property
    def head_weight(self) -> Any:
        tied = self.share_embeddings_and_output_weights
        return self.shared_embedding_or_output_weight() if tied else self.output_layer.weight

    def shards(self) -> dict[str, Tensor]:
        """Its part of the language model, under the names of the weight table."""
        experts = self._world.expert_group
        first_expert = experts.rank() * (self.config.num_moe_experts or 0) // experts.size()

        def table_name(name: str) -> str:
            name = re.sub(
                r"(?<=local_experts\.)\d+", lambda own: str(first_expert + int(own[0])), plain_name(name)
            )
            return re.sub(
                r"(?<=layers\.)\d+", lambda own: str(self.decoder.layers[int(own[0])].layer_number - 1), name
            )

        return {table_name(name): shard for name, shard in self.named_parameters() if name != "value_weight"}
