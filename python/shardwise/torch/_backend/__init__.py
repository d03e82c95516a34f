"""The torch.distributed backend "shardwise". `group.py` has the process group."""
