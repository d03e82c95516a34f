"""The models of the benchmark that times a whole step, each with its batches."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformer import Transformer


@dataclass(frozen=True)
class Workload:
    build: Callable[[], nn.Module]
    # The loss on a random batch. The model may be a peer's wrapper.
    loss: Callable[[nn.Module, torch.Generator], Tensor]
    # The class of the modules that FSDP2 is told to gather one at a time.
    block: Callable[[], type[nn.Module]]
    # Whether it computes in bf16, over fp32 master weights.
    is_mixed: bool = False


def _llama() -> nn.Module:
    """SmolLM2-135M's shape and tied embedding, with 12 of its 30 layers: 71 million parameters."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=12,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def llama_layer() -> type[nn.Module]:
    """Importing it takes seconds, so only the workloads that need it do."""
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer

    return LlamaDecoderLayer


def _llama_loss(model: nn.Module, generator: torch.Generator) -> Tensor:
    tokens = torch.randint(49152, (1, 512), generator=generator)
    return model(input_ids=tokens, labels=tokens).loss


def _short_loss(model: nn.Module, generator: torch.Generator) -> Tensor:
    tokens = torch.randint(8192, (1, 64), generator=generator)
    return nn.functional.cross_entropy(model(tokens)[0], tokens[0].roll(-1))


def _many_tensors() -> nn.Module:
    return nn.Sequential(*(nn.Linear(32, 32) for _ in range(500)))


def _many_tensors_loss(model: nn.Module, generator: torch.Generator) -> Tensor:
    return model(torch.randn(8, 32, generator=generator)).square().mean()


WORKLOADS = {
    "llama": Workload(_llama, _llama_loss, llama_layer),
    "llama_bf16": Workload(_llama, _llama_loss, llama_layer, is_mixed=True),
    # 49 million parameters and only 64 tokens, so that the cost of sharding shows most.
    "short": Workload(
        lambda: Transformer(8192, width=768, layers=6, heads=12),
        _short_loss,
        lambda: nn.TransformerEncoderLayer,
    ),
    "many_tensors": Workload(_many_tensors, _many_tensors_loss, lambda: nn.Linear),
}
