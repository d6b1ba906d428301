"""Turning a `scan` whose body is a recurrent cell into one op, for a persistent kernel."""
