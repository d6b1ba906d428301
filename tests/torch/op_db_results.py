"""What is defined of an op's results, and whether two runs agree in that."""

import torch

RELATIVE, ABSOLUTE = 1e-4, 1e-5
# How many times eager's own largest rounding error is allowed, where that is more.
ROUNDINGS = 8
# How many standard errors apart the means of two sets of draws may lie.
STANDARD_ERRORS = 7


def _product(left, values, right):
    """Factors have any signs, and beyond the values' count they are any orthonormal basis."""
    count = values.shape[-1]
    return [values, (left[..., :count] * values[..., None, :]) @ right[..., :count, :]]


def _shapes(results):
    return [torch.zeros_like(x) for x in results]


def _svd(result, args, kwargs):
    u, s, v = result
    return [_shapes(result), _product(u, s, v.mH) if u.numel() else s]


def _qr(result, args, kwargs):
    q, r = result
    return [r.abs(), q @ r, q.mH @ q] if q.numel() else [q, r.abs()]


def _topk(result, args, kwargs):
    """Unless it is asked to sort, their order is open."""
    if kwargs.get("sorted", args[4] if len(args) > 4 else True):
        return result
    return [x.sort(args[2]).values for x in result]


_UNINITIALISED = "empty empty_like empty_permuted empty_strided new_empty new_empty_strided"
_DEFINED = {
    **dict.fromkeys(_UNINITIALISED.split(), lambda x, *_: torch.zeros_like(x)),
    **dict.fromkeys(["svd", "svd_lowrank", "pca_lowrank"], _svd),
    **dict.fromkeys(["qr", "linalg.qr"], _qr),
    "linalg.svd": lambda x, *_: [_shapes(x), _product(*x)],
    "linalg.eigh": lambda x, *_: _product(x[1], x[0], x[1].mH),
    "linalg.eig": lambda x, *_: _product(x[1], x[0], torch.linalg.inv(x[1])),
    "topk": _topk,
}


def defined_part(name, result, args, kwargs):
    return _DEFINED[name](result, args, kwargs) if name in _DEFINED else result


def _wide(x):
    x = torch.as_tensor(x).detach().to_dense().cpu()
    if x.is_complex():
        return torch.view_as_real(x.to(torch.complex128).resolve_conj())
    return x.double() if x.is_floating_point() else x


def _kinds(results):
    return [
        (tuple(x.shape), x.dtype, x.device) if isinstance(x, torch.Tensor) else type(x)
        for x in results
    ]


def _assert_same_kinds(found, wanted):
    if _kinds(found) != _kinds(wanted):
        raise AssertionError(f"differs in kind: {_kinds(found)}, and eager {_kinds(wanted)}")


def assert_same_values(found, wanted, in_float64):
    """`in_float64()` gives eager's results for wider arguments, or None."""
    _assert_same_kinds(found, wanted)
    for n, (a, b) in enumerate(zip(found, wanted, strict=True)):
        if b is None:
            continue
        a, b = _wide(a), _wide(b)
        close = torch.isclose(a, b, RELATIVE, ABSOLUTE, True) if a.is_floating_point() else a == b
        if not close.all() and a.is_floating_point() and (exact := in_float64()):
            rounding = (b - _wide(exact[n])).nan_to_num(0, 0, 0).abs().max().item()
            close |= torch.isclose(a, _wide(exact[n]), RELATIVE, ABSOLUTE + ROUNDINGS * rounding)
        if not close.all():
            ours, theirs = a[~close][:3].tolist(), b[~close][:3].tolist()
            raise AssertionError(f"differs in result {n} of {tuple(a.shape)}: {ours}, not {theirs}")


def _features(draws):
    """For each draw, every element and its square, made bounded, and the means of those."""
    x = torch.stack([_wide(draw).double().flatten() for draw in draws]).atan().nan_to_num(2)
    return torch.cat([x, x.mean(1, keepdim=True), x.square().mean(1, keepdim=True)], 1)


def assert_same_distribution(found, wanted):
    """Each is a list of draws, and a draw a list of results."""
    _assert_same_kinds(found[0], wanted[0])
    for n, first in enumerate(wanted[0]):
        if first is None or not first.numel():
            continue
        a, b = (_features([draw[n] for draw in side]) for side in (found, wanted))
        error = ((a.var(0) + b.var(0)) / len(a)).sqrt()
        gaps = (a.mean(0) - b.mean(0)).abs()
        if (gaps > STANDARD_ERRORS * error + RELATIVE).any():
            raise AssertionError(f"differs in the distribution of result {n}, by {gaps.max():.3}")
