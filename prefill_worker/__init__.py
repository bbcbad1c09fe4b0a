"""What a prefill worker decides."""
