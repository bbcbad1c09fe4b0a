"""Twinpool against vLLM on one GPU, measured by an outside referee: `make gpu-bench`."""
