import os
import signal
import threading
import time

import pytest

from legato._util.threads import ThreadPool


def test_ctrl_c_leaves_no_helper_at_work():
    begun, finished = threading.Event(), []

    def work(item):
        if threading.current_thread() is threading.main_thread():
            assert begun.wait(10)
        else:
            begun.set()
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.1)
        finished.append(item)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            ThreadPool(2).each(work, [0, 1])
    finally:
        signal.signal(signal.SIGINT, previous)
    assert sorted(finished) == [0, 1]
