"""HTTP APIs, text in and out, request lifecycle and routing. No tensor code."""
