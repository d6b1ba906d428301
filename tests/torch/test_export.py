"""`legato.torch.load`, and the commands on `.pt2` files."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim, export

import legato as lg
import legato.torch
from tests.support import assert_close, run_python
from tests.torch.support import assert_agree, build


def as_tensors(nest):
    return lg.tree.map(torch.from_dlpack, nest)


class Speech(nn.Module):
    def __init__(self):
        super().__init__()
        self.window = nn.Buffer(torch.hann_window(32), persistent=False)
        self.lstm = nn.LSTM(17, 8, 2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(16, 4, bias=False)

    def forward(self, audio, gain):
        spectra = torch.stft(audio, 32, 8, window=self.window, return_complex=True).abs().mT
        hidden, (_, cell) = self.lstm(spectra * gain)
        return {"frames": self.gru(hidden.transpose(0, 1))[0], "cell": cell}


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    """The module, and its file."""
    torch.manual_seed(0)
    model, path = Speech().eval(), tmp_path_factory.mktemp("exported") / "speech.pt2"
    axes = {"audio": {0: Dim("batch")}, "gain": None}
    torch.export.save(export(model, (torch.randn(2, 100), 0.5), dynamic_shapes=axes), path)
    return model, path


def test_a_file_runs_and_saves_and_then_needs_no_pytorch(speech, compiled_device, tmp_path):
    model, path = speech
    program = legato.torch.load(path)
    assert list(program.inputs) == ["audio"]
    for batch in (1, 3):
        audio = torch.randn(batch, 100)
        wanted = {name: x.detach().numpy() for name, x in model(audio, 0.5).items()}
        assert_close(program(audio.numpy()), wanted)
    program.save(tmp_path / "speech.legato")
    np.save(tmp_path / "audio.npy", audio.numpy())
    code = (
        "import sys; sys.modules['torch'] = None; import legato as lg, numpy as np;"
        f"out = lg.load('{tmp_path}/speech.legato')(np.load('{tmp_path}/audio.npy'));"
        f"np.save('{tmp_path}/out.npy', out['frames'])"
    )
    done = run_python("-c", code, LEGATO_DEVICE=compiled_device)
    assert done.returncode == 0, done.stderr
    assert_close(np.load(tmp_path / "out.npy"), wanted["frames"])


def test_the_commands_take_a_file(speech, command):
    model, path = speech
    audio, path = torch.randn(3, 100), str(path)
    np.save("audio.npy", audio.numpy())
    assert command("compile", path, "-o", "speech.legato")[:2] == (0, "speech.legato: (audio)\n")
    for file in (path, "speech.legato"):
        assert command("run", file, "-i", "audio=audio.npy", "-o", "out.npz")[0] == 0
        assert_close(np.load("out.npz")["cell"], model(audio, 0.5)["cell"].detach().numpy())
    for name in ("explain", "profile"):
        status, out, _ = command(name, path, "--size", "audio.0=2")
        assert status == 0 and "lstm" in out
    status, out, _ = command("check", path, "-i", "audio=audio.npy", "--device", "reference")
    assert status == 0 and out.startswith("0 of ")


def test_check_finds_the_node_that_differs(speech, monkeypatch):
    monkeypatch.setitem(legato.torch.lowering.registry.LOWERINGS, "abs", lambda z: abs(z) * 1.01)
    checks = legato.torch.check(speech[1], {"audio": torch.randn(2, 100)}, device="reference")
    assert [(x.op, round(x.error, 3)) for x in checks if x.error > 1e-4] == [("abs.default", 0.01)]


def test_a_file_of_transformers_opens_where_its_classes_are_not_imported(tmp_path):
    model, arguments = build("vit", "cpu")
    torch.export.save(export(model, (), arguments(1, 0)), tmp_path / "vit.pt2")
    saved = tmp_path / "vit.legato"
    done = run_python(
        "-m", "legato", "compile", tmp_path / "vit.pt2", "-o", saved, "--device", "reference"
    )
    assert (done.returncode, done.stderr) == (0, "")
    given = arguments(1, 0)
    assert_agree(
        as_tensors(lg.load(saved, device="reference")(given["pixel_values"].numpy()))["logits"],
        model(**given),
    )


def test_a_program_can_be_made_for_a_gpu_that_is_not_here():
    exported = export(nn.Linear(4, 3), (torch.ones(2, 4),))
    assert "sm_80" in str(legato.torch.load(exported, target="sm_80").explain())


def test_state_goes_in_and_comes_out_and_the_weights_are_copies(device):
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.total, self.gain = nn.Buffer(torch.zeros(2)), nn.Parameter(torch.full([2], 3.0))

        def forward(self, x):
            return self.total.add_(x) * self.gain

    model = Running()
    program, state = legato.torch.load(export(model, (torch.ones(2),))), {"total": lg.zeros(2)}
    model.gain.data.zero_()
    for _ in range(3):
        y, state = program(lg.asarray([1.0, 2.0]), state)
    assert (y.tolist(), state["total"].tolist()) == ([9, 18], [3, 6])


def test_a_random_model_takes_a_seed(device):
    program = legato.torch.load(export(nn.Dropout(0.5), (torch.ones(200),)))
    first, again, other = (program(lg.ones(200), seed=n).tolist() for n in (1, 1, 2))
    assert first == again != other and set(first) == {0, 2}


def test_sizes_that_follow_from_others_are_checked(device, tmp_path):
    class Pairs(nn.Module):
        def forward(self, parts, *, extra):
            return parts["x"].view(-1, 2).sum(1) + extra[1:]

    n = Dim("n", max=50)
    axes = {"parts": {"x": [2 * n]}, "extra": [n + 1]}
    exported = export(
        Pairs(), ({"x": torch.ones(8)},), {"extra": torch.ones(5)}, dynamic_shapes=axes
    )
    torch.export.save(exported, tmp_path / "pairs.pt2")
    program = legato.torch.load(tmp_path / "pairs.pt2")
    assert program({"x": lg.arange(6.0)}, extra=lg.arange(4.0)).tolist() == [2, 7, 12]
    for lengths in ((7, 4), (6, 5), (200, 101)):
        with pytest.raises(lg.ShapeError):
            program({"x": lg.ones(lengths[0])}, extra=lg.ones(lengths[1]))


@pytest.mark.parametrize(
    ("condition", "other"),
    [
        (lambda a, b, n: a % 4 == 0, (9, 3, 7)),
        (lambda a, b, n: a > b, (3, 8, 7)),
        (lambda a, b, n: a != 7, (7, 3, 7)),
        (lambda a, b, n: n > 5, (8, 3, 2)),
        (lambda a, b, n: int(a * 0.3) < b, (40, 3, 7)),
        (lambda a, b, n: (a % 4 == 0) | (b == 5), (9, 3, 7)),
    ],
)
def test_an_input_that_would_take_another_branch_is_refused(condition, other, tmp_path):
    class Branch(nn.Module):
        def forward(self, parts, n):
            x, y = parts
            return x.sum() + y.sum() + n if condition(x.shape[0], y.shape[0], n) else -x

    free = Dim.AUTO
    exported = export(
        Branch(), ([torch.ones(8), torch.ones(3)], 7), dynamic_shapes=[[[free], [free]], free]
    )
    torch.export.save(exported, tmp_path / "branch.pt2")
    program = legato.torch.load(tmp_path / "branch.pt2", "reference")
    assert program([np.ones(8, np.float32), np.ones(4, np.float32)], 8).item() == 20
    with pytest.raises(lg.Error, match="exported for"):
        program([np.ones(n, np.float32) for n in other[:2]], other[2])


def test_a_loop_runs_on_the_device(device):
    class Halve(nn.Module):
        def forward(self, x):
            count = torch.zeros((), dtype=torch.int64)
            return torch.while_loop(
                lambda x, n: x.max() > 1, lambda x, n: (x / 2, n + 1), (x, count)
            )

    program = legato.torch.load(export(Halve(), (torch.ones(2),)))
    assert program(lg.asarray([1000.0, 3.0]))[1].item() == 10


def test_a_bad_file_is_one_clear_line(speech, command, tmp_path):
    whole = speech[1].read_bytes()
    (tmp_path / "cut.pt2").write_bytes(whole[: len(whole) // 2])
    torch.save({"weight": torch.ones(2)}, tmp_path / "weights.pt2")
    for name in ("cut.pt2", "weights.pt2", "missing.pt2"):
        status, out, errors = command("run", name)
        assert (status, out, errors.count("\n")) == (1, "", 1) and name in errors
    with pytest.raises(lg.DTypeError, match=r"torch\.export"):
        legato.torch.load(nn.ReLU())
