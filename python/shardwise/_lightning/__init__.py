"""The strategies for Lightning, which comes as `lightning` and as `pytorch_lightning`.

The two have the same classes, but neither takes the other's. So the classes here have no base of
Lightning's when they run, and `shardwise.lightning` and `shardwise.pytorch_lightning` add theirs.
"""
