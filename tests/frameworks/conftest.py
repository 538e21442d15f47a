import pytest
import torch


def pytest_itemcollected(item):
    """These tests run on whichever device there is."""
    if torch.cuda.is_available():
        item.add_marker(pytest.mark.gpu)
