"""Saved programs. `docs/saved-programs.md` specifies the format, which every release must read."""
