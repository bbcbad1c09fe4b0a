import numpy as np
import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_and_quiet():
    torch.manual_seed(0)
    with np.errstate(all="ignore"):  # The interpreter also computes the lanes that are masked.
        yield
