"""Moving KV blocks between workers: leases, pulls and transports."""
