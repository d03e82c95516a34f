"""The torch.distributed backend "shardwise".

A call goes from the process group in `group.py`, through its device's queue in `work_queue.py`, to
`collectives.py`, which turns any tensors into arrays for the communicator. Sends and receives have
queues of their own, in `point_to_point.py`.
"""
