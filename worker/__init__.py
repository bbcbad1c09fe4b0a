"""What both roles share: memory, sequences, the step loop and the links."""
