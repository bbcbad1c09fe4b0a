"""Tensors: the model, its KV storage and the sampler. It runs a planned step."""
