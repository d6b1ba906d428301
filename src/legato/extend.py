"""Adding ops to legato."""

from legato.ops.custom import Kernel, custom_op

__all__ = ["Kernel", "custom_op"]
