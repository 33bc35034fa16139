"""The stand-in's devices, memory and streams, and the rules for using them.

Order is kept with vector clocks. Each stream numbers its operations, and a clock holds, for each stream, the latest
operation that is known to be done. Waiting merges clocks. Each thread has a clock of its own, so a wait that happens to
be made on another thread never hides a race.
"""

import atexit
import json
import os
import threading
import traceback
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from types import SimpleNamespace

import torch

SETTINGS = SimpleNamespace(**json.loads(os.environ["STAND_IN"]))
VISIBLE = os.environ["CUDA_VISIBLE_DEVICES"].split(",")  # The cards that this process counts from 0.
POOL = 4  # torch has 32 streams for each priority, and hands them out in turn. Fewer show a clash sooner.

undisguised = torch._C.DisableTorchFunction  # Within this, a tensor is the CPU tensor that it really is.
in_kernel = ContextVar("in_kernel", default=False)  # So it is on the threads that help with a kernel's work, too.
lock = threading.RLock()


class Fault(BaseException):
    """What would go wrong on a card. It is no `Exception`, so that no fallback takes it for an ordinary failure."""


def log(kind, text=""):
    """Appends an event to the log, if there is one."""
    if SETTINGS.log:
        with open(SETTINGS.log, "a") as file:
            print(json.dumps([kind, text]), file=file)


def caller():
    """Returns the innermost line that is not the stand-in's or torch's."""
    own = (os.path.dirname(__file__) + os.sep, os.path.dirname(torch.__file__) + os.sep)
    frame = next((frame for frame in reversed(traceback.extract_stack()) if not frame.filename.startswith(own)), None)
    return f"{frame.filename}:{frame.lineno}" if frame else "an unknown line"


def fault(text):
    """Logs and raises a `Fault`, and makes sure that the process ends with an error."""
    log("fault", f"{text}, at {caller()}")
    atexit.register(os._exit, 1)  # Even if this thread's error is lost.
    raise Fault(text)


class Clock(dict):
    """A vector clock: for each stream, the number of its latest operation that is known to be done."""

    def merge(self, other):
        """Takes in what another clock knows to be done."""
        with lock:
            for stream, tick in other.items():
                self[stream] = max(self.get(stream, 0), tick)

    def covers(self, other):
        """Returns whether this clock knows all of another's operations to be done."""
        return all(self.get(stream, 0) >= tick for stream, tick in other.items())


class Host(threading.local):
    """What is particular to a thread."""

    def __init__(self):
        self.device = 0
        self.streams = {}  # The current stream of each device, where it is not the default.
        self.clock = Clock()
        self.capture = None  # The graph that it is recording.


host = Host()
_in_use = set()


def use_device(index):
    """Notes that this process uses a card. A second is a fault: it takes half a gigabyte from that card's process."""
    if index >= len(VISIBLE):
        fault(f"there is no card {index}")
    _in_use.add(index)
    if len(_in_use) > 1:
        fault(f"one process uses the cards {sorted(_in_use)}")


def index_of(device):
    """Returns the index of a card, which by default is the current one."""
    if isinstance(device, int):
        return device
    index = None if device is None else torch.device(device).index
    return host.device if index is None else index


class Stream:
    """Stands in for `torch.cuda.Stream`."""

    def __init__(self, index):
        self.index = index
        self.device = torch.device("cuda", index)
        self.clock = Clock()
        self.capture = None

    def wait_stream(self, other):
        """Orders later work after all that another stream has queued."""
        self.clock.merge(other.clock)

    def wait_event(self, event):
        """Orders later work after an event."""
        self.clock.merge(event.clock)

    def synchronize(self):
        """Makes the host wait for this stream."""
        wait_for(self, "synchronize")


STREAMS = []


@cache
def stream_of(index, priority=None, number=0):
    """Returns a stream of a card's pool, or with no priority its default stream."""
    STREAMS.append(Stream(index))
    return STREAMS[-1]


_handed_out = {}


def pooled_stream(device=None, priority=0):
    """Returns the next stream of the pool, as `torch.cuda.Stream()` does."""
    index = index_of(device)
    use_device(index)
    with lock:
        number = (_handed_out.get((index, priority), -1) + 1) % POOL
        _handed_out[index, priority] = number
        return stream_of(index, priority, number)


def current_stream(device=None):
    """Returns this thread's current stream on a card."""
    index = index_of(device)
    use_device(index)
    with lock:
        return host.streams.get(index) or stream_of(index)


def wait_for(stream, what):
    """Makes the host wait for all that a stream has queued. On the default stream that idles the card: a stall."""
    if host.capture:
        fault(f"{what} waits for the card inside a capture")
    if stream is stream_of(stream.index):
        log("stall", f"{what} at {caller()}")
    host.clock.merge(stream.clock)


class Event:
    """Stands in for `torch.cuda.Event`."""

    def __init__(self, **options):
        self.clock = Clock()

    def record(self, stream=None):
        """Marks all that a stream has queued so far."""
        with lock:
            self.clock = Clock((stream or current_stream()).clock)

    def synchronize(self):
        """Makes the host wait for this event."""
        if host.capture:
            fault("an event is waited for inside a capture")
        host.clock.merge(self.clock)


@dataclass(eq=False)
class Buffer:
    """What is known of one storage: on a card, or pinned on the host if `device` is None."""

    device: int | None
    graph: object = None  # A weak reference to the graph in whose capture it was allocated.
    written: Clock = field(default_factory=Clock)
    read: Clock = field(default_factory=Clock)
    replays: int = 0  # How often a graph has overwritten it.


def buffer_of(tensor):
    """Returns the `Buffer` of a tensor's storage, or None for ordinary host memory."""
    with undisguised():
        return getattr(tensor.untyped_storage(), "buffer", None) if tensor.layout == torch.strided else None


def card_of(tensor):
    """Returns the index of the tensor's card, or None on the host."""
    buffer = buffer_of(tensor)
    return buffer and buffer.device


def allocate(tensor, device):
    """Marks a new tensor as being on a card, or as pinned."""
    buffer = Buffer(device, graph=host.capture.reference if host.capture else None)
    with undisguised():
        tensor.untyped_storage().buffer = buffer
    return buffer


def queue(device, what, reads, writes):
    """Accounts for one operation on the current stream, given the buffers that it reads and writes."""
    stream = current_stream(device)
    if host.capture and stream.capture is not host.capture:
        fault(f"{what} is on another stream than the capture")
    if stream.capture:
        if stream.capture is not host.capture:
            fault(f"{what} lands in another thread's capture")
        stream.capture.reads.update(reads)
        stream.capture.writes.update(writes)
        return
    with lock:
        stream.clock.merge(host.clock)
        tick = stream.clock.get(stream, 0) + 1
        stream.clock[stream] = tick
        for buffer in (*reads, *writes):
            if not stream.clock.covers(buffer.written):
                fault(f"{what} uses a tensor that another stream writes, with no wait")
        for buffer in writes:
            if not stream.clock.covers(buffer.read):
                fault(f"{what} overwrites a tensor that another stream reads, with no wait")
            buffer.written = Clock({stream: tick})
        for buffer in reads:
            buffer.read[stream] = tick
