"""The hooks and state that connect a model's parameters, gradients and buffers to the engines.

Start with `engine_state.py`, which has one engine and its parameters. `backward.py` takes a
gradient from autograd to the engine, `grad_state.py` follows it from there to the step, and
`unit_hooks.py` gathers the weights at stage 3.
"""
