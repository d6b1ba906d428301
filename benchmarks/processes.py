"""Jobs that compile side by side in processes, and are timed alone.

When a job asks to be `alone`, every other job's process group is stopped until it has finished, so
it has the cores as well as the GPU. The processes are forked: the caller must not have used CUDA.
"""

import fcntl
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import wait

from benchmarks.exclusive import SCHEDULER, TIME

#: Names a file to lock while timing, for runs that share a GPU with other programs.
LOCK = "LEGATO_BENCH_LOCK"


@dataclass(frozen=True)
class Job:
    name: str
    results: Callable[[], Iterable]
    #: How many of the places it takes.
    places: int = 1


@dataclass(frozen=True)
class Failure:
    message: str


class _Worker:
    """A process that runs jobs by number, and sends each one's results and then None."""

    def __init__(self, jobs, scheduler):
        self.pipe, theirs = multiprocessing.Pipe()
        self.job, self.failed = None, False
        context = multiprocessing.get_context("fork")
        self.process = context.Process(target=self._serve, args=(jobs, theirs, scheduler))
        self.process.start()
        os.setpgid(self.process.pid, 0)
        theirs.close()

    def _serve(self, jobs, pipe, scheduler):
        self.pipe.close()
        os.environ[SCHEDULER] = scheduler
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with suppress(EOFError):
            while True:
                job = jobs[pipe.recv()]
                try:
                    for result in job.results():
                        pipe.send(result)
                except SystemExit as stop:
                    pipe.send(Failure(str(stop)))
                except Exception:
                    pipe.send(Failure(traceback.format_exc()))
                pipe.send(None)

    def receive(self):
        """What has arrived. `job` is None once it has ended."""
        try:
            result = self.pipe.recv()
        except (EOFError, ConnectionResetError):
            self.process.join()
            result, self.job = Failure(f"its process ended with {self.process.exitcode}"), None
        self.failed |= isinstance(result, Failure)
        if result is None:
            self.job = None
        return [] if result is None else [result]

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def close(self):
        self.signal(signal.SIGKILL)
        self.process.join()
        self.pipe.close()


class _Scheduler:
    def __init__(self, jobs, places, reuse, listener):
        self.jobs, self.places, self.reuse, self.listener = jobs, places, reuse, listener
        self.queue, self.workers = deque(range(len(jobs))), []
        #: The connection and the process group of each that waits to be alone.
        self.asking = deque()
        #: For how many nanoseconds jobs have stood still.
        self.stopped = 0

    def start_jobs(self):
        idle = [worker for worker in self.workers if worker.job is None]
        for worker in [worker for worker in idle if worker.failed or not self.reuse]:
            idle.remove(worker)
            self.retire(worker)
        while self.queue and self.has_room(self.jobs[self.queue[0]]):
            if not idle:
                idle.append(_Worker(self.jobs, self.listener.getsockname()))
                self.workers.append(idle[0])
            worker, number = idle.pop(), self.queue.popleft()
            worker.job = self.jobs[number]
            worker.pipe.send(number)
        for worker in idle:
            self.retire(worker)

    def retire(self, worker):
        self.workers.remove(worker)
        worker.close()

    def has_room(self, job):
        taken = sum(worker.job.places for worker in self.workers if worker.job)
        return not taken or taken + job.places <= self.places

    def accept(self):
        connection = self.listener.accept()[0]
        group = int.from_bytes(connection.recv(8))
        if group != TIME:
            self.asking.append((connection, group))
            return
        with connection, suppress(ConnectionError):
            connection.sendall((time.monotonic_ns() - self.stopped).to_bytes(8))

    def listen(self):
        ready = wait([self.listener, *(worker.pipe for worker in self.workers)])
        if self.listener in ready:
            self.accept()
        for worker in (worker for worker in self.workers if worker.pipe in ready):
            job = worker.job
            yield from ((job, result) for result in worker.receive())

    def grant(self):
        connection, group = self.asking.popleft()
        others = [worker for worker in self.workers if worker.process.pid != group]
        with connection, _machine_lock(), suppress(ConnectionError):
            start = time.monotonic_ns()
            try:
                for worker in others:
                    worker.signal(signal.SIGSTOP)
                connection.sendall(b"!")
                connection.recv(1)
            finally:
                for worker in others:
                    worker.signal(signal.SIGCONT)
                self.stopped += time.monotonic_ns() - start

    def run(self):
        self.start_jobs()
        while self.workers:
            yield from self.listen()
            while self.asking:
                self.grant()
            self.start_jobs()


@contextmanager
def _machine_lock():
    with ExitStack() as stack:
        if path := os.environ.get(LOCK):
            fcntl.flock(stack.enter_context(open(path, "w")), fcntl.LOCK_EX)
        yield


def run(jobs, places, *, reuse=False):
    """Yields each job with each of its results, as they come. One that fails ends with a `Failure`.

    Each job has a new process, unless `reuse` lets it follow one that did not fail.
    """
    sys.stdout.flush()
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/socket")
        listener.listen()
        scheduler = _Scheduler(jobs, places, reuse, listener)
        handler = signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
        try:
            yield from scheduler.run()
        finally:
            signal.signal(signal.SIGTERM, handler)
            for worker in scheduler.workers:
                worker.close()
