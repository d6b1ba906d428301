"""Checking and timing one problem."""

import gc
import warnings
from dataclasses import dataclass
from functools import partial

import optree
import torch

import legato as lg
from benchmarks import device_time
from benchmarks.sweep.problem import BF16, FP16, FP32

#: The greatest relative L2 error. That of TF32 would be 3e-4.
TOLERANCES = {FP32: 1e-4, FP16: 3e-3, BF16: 2e-2}
#: No element may be off by more than this many tolerances, relative to the largest. It finds a
#: wrong edge, which the norm of a large result would hide.
OUTLIER = 3
WIDER = {FP16: FP32, BF16: FP32, FP32: torch.float64, torch.complex64: torch.complex128}


@dataclass(frozen=True)
class Timing:
    """In seconds."""

    ours: float
    theirs: float
    #: The fastest.
    peer: str

    @property
    def ratio(self):
        return self.theirs / self.ours


def check(found, wanted, dtype):
    """Stop unless each of the tensors `found` is near enough. Integers must be equal."""
    for n, (a, b) in enumerate(zip(*map(optree.tree_leaves, (found, wanted)), strict=True)):
        if a.shape != b.shape or WIDER.get(a.dtype, a.dtype) != b.dtype:
            raise SystemExit(f"result {n} is {a.dtype} {tuple(a.shape)}, against {tuple(b.shape)}")
        if a.dtype not in WIDER:
            if wrong := (a != b).count_nonzero().item():
                raise SystemExit(f"result {n} has {wrong} wrong integers")
            continue
        difference = b - a
        for order, most in ((2, TOLERANCES[dtype]), (torch.inf, OUTLIER * TOLERANCES[dtype])):
            error, size = (torch.linalg.vector_norm(x, order) for x in (difference, b))
            if not error <= most * size:
                raise SystemExit(f"result {n} is off by {error / size:.2g} in the {order}-norm")


def _merged(operands, places, values):
    given = dict(zip(places, values, strict=True))
    return [given.get(n, x) for n, x in enumerate(operands)]


def _widened(x):
    return x.to(WIDER.get(x.dtype, x.dtype))


def _tensors(arrays):
    return optree.tree_map(torch.from_dlpack, arrays)


class Trial:
    """A problem with its operands, and legato's program for it."""

    def __init__(self, problem, device):
        torch.manual_seed(0)
        self.problem, operands = problem, problem.operands
        self.tensors = [operand.make(problem.dtype, device) for operand in operands]
        self.learned = [n for n, x in enumerate(operands) if x.has_gradient]
        self.given = [n for n, x in enumerate(operands) if problem.backward or not x.is_weight]
        # Copies, since legato does not prepack weights that another library could change.
        arrays = list(map(lg.asarray, self.tensors))
        self.arguments = [arrays[n] for n in self.given]
        if problem.backward:
            shape = (problem.reference or problem.peers[0].function)(*self.tensors).shape
            self.cotangent = torch.randn(shape, device=device).to(problem.dtype)
            self.arguments.append(lg.asarray(self.cotangent))

        def forward(*given):
            return problem.ours(*_merged(arrays, self.given, given))

        function = self._ours_with_gradients if problem.backward else forward
        self.program = lg.jit(function).compile(*self.arguments)

    def _ours_with_gradients(self, *arguments):
        *operands, cotangent = arguments
        result, pull_back = lg.vjp(
            lambda *learned: self.problem.ours(*_merged(operands, self.learned, learned)),
            *(operands[n] for n in self.learned),
        )
        return result, pull_back(cotangent)

    def run(self):
        return self.program(*self.arguments)

    def _forward(self, *tensors):
        results = self.program(*map(lg.asarray, tensors), *self.arguments[len(tensors) :])
        return torch.from_dlpack(optree.tree_leaves(results)[0])

    def in_pytorch(self, function, tensors):
        """A function of nothing that gives what `run` does."""
        if not self.problem.backward:
            return partial(function, *tensors)
        # It lies in memory as the result does, as it would in a model.
        like = []

        @torch.enable_grad()
        def with_gradients():
            leaves = [tensors[n].detach().requires_grad_() for n in self.learned]
            result = function(*_merged(tensors, self.learned, leaves))
            if not like:
                like.append(torch.empty_like(result).copy_(self.cotangent))
            return result.detach(), torch.autograd.grad(result, leaves, like[0])

        return with_gradients

    def expected(self):
        problem = self.problem
        reference = problem.reference or problem.peers[0].function
        if problem.reveal:
            reference = problem.reveal(self._forward, *self.tensors)
        # Without cuDNN, whose search for an algorithm takes longer than any of them.
        with torch.backends.cudnn.flags(enabled=False):
            return self.in_pytorch(reference, list(map(_widened, self.tensors)))()

    def check(self):
        check(_tensors(self.run()), self.expected(), self.problem.dtype)

    def peers(self):
        """The name and the call of each that takes this problem."""
        for peer in self.problem.peers:
            function = peer.function
            if peer.is_compiled:
                torch.compiler.reset()
                function = torch.compile(function, dynamic=False, fullgraph=True)
            call = self.in_pytorch(function, peer.arrange(*self.tensors))
            try:
                with warnings.catch_warnings(action="ignore"):
                    call()
            except RuntimeError as error:
                if not peer.may_decline or isinstance(error, torch.OutOfMemoryError):
                    raise
            else:
                yield peer.name, call

    def time(self):
        timer = partial(device_time.legato_timer, self.program, self.arguments)
        calls = device_time.calls_for(timer())
        timers = {name: device_time.pytorch_timer(call, calls) for name, call in self.peers()}
        ours, *theirs = device_time.in_turns([timer(calls), *timers.values()])
        return Timing(ours, *min(zip(theirs, timers, strict=True)))


def measure(problem):
    """Its `Timing`, once its result is known to be right."""
    try:
        trial = Trial(problem, "cuda")
        trial.check()
        torch.cuda.empty_cache()
        return trial.time()
    finally:
        trial = None
        gc.collect()
        torch.cuda.empty_cache()
