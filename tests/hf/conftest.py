import pytest
import torch
import transformers


@pytest.fixture(autouse=True)
def quiet_and_seeded():
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
