"""What `shard` and `load` know of the models of Transformers and of PEFT's adapters.

Neither library is imported unless the program has imported it.
"""
