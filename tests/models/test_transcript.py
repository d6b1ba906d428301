import pytest

from legato.models.whisper.transcript import cut_window

STAMP = 1000  # The timestamp for 0 s. Each later one is 320 samples on.
WINDOW = 480000


@pytest.mark.parametrize(
    ("tokens", "spans", "used"),
    [
        ([], [], WINDOW),
        ([5, 6], [(0, WINDOW)], WINDOW),
        ([1000, 5, 1010], [(0, 3200)], WINDOW),
        ([1000, 5, 1010, 1020, 6, 1030], [(0, 3200), (6400, 9600)], WINDOW),
        ([1000, 5, 1010, 1010, 6], [(0, 3200)], 3200),
        ([1000, 5, 1010, 1010], [(0, 3200)], 3200),
    ],
)
def test_a_window_is_used_up_to_its_last_finished_segment(tokens, spans, used):
    pieces, found = cut_window(tokens, STAMP, WINDOW)
    assert ([(piece.start, piece.end) for piece in pieces], found) == (spans, used)


def test_no_segment_ends_after_the_audio():
    (piece,), used = cut_window([1000, 5, 1500], STAMP, 8000)
    assert (piece.end, used) == (8000, 8000)
