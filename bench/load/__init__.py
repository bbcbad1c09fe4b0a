"""An open-loop load generator for any OpenAI endpoint."""
