"""Registers the backend. Every `import torch` runs this, so it is apart from the package."""

from typing import Any


def _create(*arguments: Any) -> Any:
    from shardwise.torch._backend.group import ProcessGroupShardwise

    return ProcessGroupShardwise(*arguments)


def register() -> None:
    import torch.distributed as dist

    if dist.is_available() and "shardwise" not in dist.Backend.backend_list:
        dist.Backend.register_backend("shardwise", _create, devices=["cpu", "cuda"])
