"""What processes agree on: messages, settings, block hashes and the cost model."""
