"""`twinpool bench transfer`: the production transports between two processes, with no model."""
