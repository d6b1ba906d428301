import pytest


@pytest.fixture
def place(compiled_device, monkeypatch):
    """PyTorch's name for each device that compiles, with TF32 off and nothing compiled yet."""
    import torch

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.compiler.reset()
    torch.manual_seed(0)
    return torch.device(compiled_device)


@pytest.fixture
def programs(monkeypatch):
    """Those that the backend of `torch.compile` has made."""
    import torch

    from legato.torch.dynamo import compiled

    def noting(program, *rest):
        made.append(program)
        return wrap(program, *rest)

    torch.compiler.reset()
    made, wrap = [], compiled.TensorProgram
    monkeypatch.setattr(compiled, "TensorProgram", noting)
    return made
