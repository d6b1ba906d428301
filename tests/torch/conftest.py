import pytest


@pytest.fixture
def place(compiled_device, monkeypatch):
    """PyTorch's name for each device that compiles, with TF32 off and nothing compiled yet."""
    import torch

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.compiler.reset()
    torch.manual_seed(0)
    return torch.device(compiled_device)
