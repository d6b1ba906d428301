"""What the array API standard lets a library say about itself."""

from typing import Any

from legato.ir import dtypes
from legato.ir.dtypes import DType
from legato.ops.core.dtype_info import isdtype
from legato.runtime.devices import devices, get_device

# NumPy's limit, which every array meets on its way to or from the host.
_MAX_DIMENSIONS = 64


class NamespaceInfo:
    """Every device has the same dtypes, so a `device` argument is only checked."""

    def capabilities(self) -> dict[str, bool | int]:
        """The optional features. Shapes depend on data only outside `jit`."""
        return {
            "boolean indexing": True,
            "data-dependent shapes": True,
            "max dimensions": _MAX_DIMENSIONS,
        }

    def default_device(self) -> str:
        """Where new arrays go in this thread."""
        return get_device(None).name

    def devices(self) -> list[str]:
        """The devices that can be used, the fastest first."""
        return devices()

    def default_dtypes(self, *, device: str | None = None) -> dict[str, DType]:
        """The dtypes that Python numbers and indices take."""
        get_device(device)
        return {
            "real floating": dtypes.DEFAULT["float"],
            "complex floating": dtypes.DEFAULT["complex"],
            "integral": dtypes.DEFAULT["int"],
            "indexing": dtypes.int64,
        }

    def dtypes(self, *, device: str | None = None, kind: Any = None) -> dict[str, DType]:
        """The standard's dtypes of `kind`, by name. Floats of 8 and 16 bits are not among them."""
        get_device(device)
        return {
            dtype.name: dtype
            for dtype in dtypes.ALL
            if not dtypes.is_narrow(dtype) and (kind is None or isdtype(dtype, kind))
        }


def __array_namespace_info__() -> NamespaceInfo:
    """The capabilities, devices and dtypes of legato, as the array API standard asks for them."""
    return NamespaceInfo()
