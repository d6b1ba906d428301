"""Making arrays, and rearranging their elements."""
