"""Two GPUs and their streams. Work is done at once; the log says what a real one was asked."""

import os
import threading
from collections import deque


class CUDARuntimeError(RuntimeError):
    pass


class _Current(threading.local):
    def __init__(self):
        self.devices, self.streams = [0], []


_current = _Current()


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0 if null else id(self)

    def __enter__(self):
        _current.streams.append(self)
        return self

    def __exit__(self, *error):
        _current.streams.pop()

    def record(self):
        return self.ptr

    def wait_event(self, event):
        machine.log.append(("follow", machine.device_id, self.ptr, event))

    def synchronize(self):
        machine.record("wait")


Stream.null = Stream(null=True)


class Device:
    compute_capability = "emulated"

    def __init__(self, device):
        self.id = device

    def __enter__(self):
        machine.check_process()
        _current.devices.append(self.id)
        return self

    def __exit__(self, *error):
        _current.devices.pop()

    @property
    def cublas_handle(self):
        return self.id, threading.get_ident()


class Machine:
    Device = Device

    def __init__(self):
        self.log = deque(maxlen=10_000)
        self.pinned, self.process = set(), os.getpid()
        # The order in which blocks and threads take turns. No result may depend on it.
        self.is_backward = False
        # The most turns of loops that any one thread has taken.
        self.most_turns = 0

    @property
    def device_id(self):
        return _current.devices[-1]

    def get_current_stream(self):
        return _current.streams[-1] if _current.streams else Stream.null

    def check_process(self):
        if os.getpid() != self.process:
            raise CUDARuntimeError("cudaErrorInitializationError: initialization error")

    def record(self, event):
        self.log.append((event, self.device_id, self.get_current_stream().ptr))

    def count(self, event):
        return sum(entry[0] == event for entry in self.log)


machine = Machine()
