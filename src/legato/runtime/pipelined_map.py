"""`Program.map`: uploading, computing and downloading different batches at once."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from legato.ir.dtypes import HostArray
from legato.ops.core.storage import Storage
from legato.runtime.calls import Call
from legato.runtime.signature import Arguments


class _Batch:
    """A call that has been queued."""

    def __init__(self, call: Call, arguments: Arguments) -> None:
        def send(host: HostArray) -> Storage:
            storage, wait = call.device.send(host)
            uploads.callback(wait)
            return storage

        with ExitStack() as uploads:
            self._results = call.binding.run(call.upload(arguments, send), call.donated)
            #: Waits until the host arrays have been read.
            self.finish_upload = uploads.pop_all().close
        self._call = call
        self._downloads: list[Callable[[], HostArray]] = []
        self._error: Exception | None = None

    def start_download(self) -> None:
        """Waits for the call. What went wrong in it is raised in its turn, by `result`."""
        try:
            for x in self._results[len(self._downloads) :]:
                self._downloads.append(self._call.device.receive(x._held(), x._type))
        except Exception as error:
            self._error = error

    def result(self) -> Any:
        self.start_download()
        self.finish_upload()
        hosts = [finish() for finish in self._downloads]
        if self._error and len(hosts) < len(self._results):
            raise self._error
        return self._call.results.unflatten(hosts)


def overlapped(calls: Iterator[tuple[Call, Arguments]], refills: bool) -> Iterator[Any]:
    """The result of each call. An error comes after the results of all the calls before it.

    `refills` says whether getting the next call may change the arrays of the last.
    """
    pending: deque[_Batch] = deque()
    try:
        yield from _results(calls, refills, pending)
    finally:
        # A frame may outlive its generator's end, in a traceback or on Python 3.12.3.
        pending.clear()


def _results(
    calls: Iterator[tuple[Call, Arguments]], refills: bool, pending: deque[_Batch]
) -> Iterator[Any]:
    failure: Exception | None = None
    # How many calls are queued behind one whose download starts. Uploads that need not wait for
    # each other can be queued one sooner.
    lead = 1 if refills else 2
    while True:
        try:
            if pending and refills:
                pending[-1].finish_upload()
            call = next(calls, None)
            if call is None:
                break
            pending.append(_Batch(*call))
        except Exception as error:
            failure = error
            break
        # Each wait here is for a stage that has its next work queued behind it.
        if len(pending) > lead:
            pending[-1 - lead].start_download()
        if len(pending) > lead + 1:
            yield pending.popleft().result()
    while pending:
        for n in range(min(len(pending), 2)):
            pending[n].start_download()
        yield pending.popleft().result()
    if failure:
        raise failure
