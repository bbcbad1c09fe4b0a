import pytest

from tests.support.processes import serve


@pytest.fixture(scope="session")
def server(tiny_model):
    """One prefill and one decode worker, with blocks of 16 tokens and chunks of 64."""
    sizes = ("--block-size", 16, "--max-num-batched-tokens", 64, "--kv-cache-tokens", 2048)
    with serve(
        tiny_model, "--local-prefill", "never", "--served-model-name", "tiny", *sizes
    ) as server:
        yield server
