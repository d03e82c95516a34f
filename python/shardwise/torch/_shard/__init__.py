"""The hooks and state that connect a model's parameters, gradients and buffers to the engines."""
