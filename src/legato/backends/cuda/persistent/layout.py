"""The numbers that the headers of this package have too."""

THREADS, WARPS, HELPER_THREADS = 256, 8, 128
SMEM_UNIT = 16
TILE_N, GAP, MAX_STAGES = 8, 64, 16
#: The bytes of `Control`, rounded up.
CONTROL_BYTES = 448
#: In the workspace: where the number of trips is, and where the cycles of each phase start.
TRIPS_AT, CLOCKS_AT = 256, 512


def rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
