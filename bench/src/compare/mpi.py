"""The benchmark's work through mpi4py, with the arguments and output of mpi.c.

Only the last byte of a message is written and checked: more would time the interpreter.
"""

import ctypes
import json
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter_ns

from mpi4py import MPI

WORLD = MPI.COMM_WORLD
RANK, RANKS = WORLD.rank, WORLD.size
OTHER = 1 - RANK
WINDOW = 64
LINE = ctypes.CDLL(str(Path(__file__).with_name("line.so")))
LINE.line_ns.restype = ctypes.c_double

Round = Callable[[int], object]


def require(condition: bool) -> None:
    if not condition:
        print("a payload arrived damaged", file=sys.stderr)
        WORLD.Abort(1)


def buffers(size: int, offset: int) -> tuple[memoryview, memoryview]:
    """Two buffers whose bytes make sane doubles."""
    first, second = (memoryview(bytearray(b"?") * (offset + size))[offset:] for _ in range(2))
    return first, second


def round_trips(work: str, size: int, offset: int, count: int) -> list[float]:
    """Half of each round trip, in nanoseconds."""
    outgoing, incoming = buffers(max(size, 1), offset)
    send, receive = WORLD.Ssend if work == "synchronous" else WORLD.Send, WORLD.Recv
    source, tag = (MPI.ANY_SOURCE, MPI.ANY_TAG) if work == "wildcard" else (OTHER, 0)
    is_probed, warm = work == "probe", count // 4 + 1
    times = []
    for turn in range(warm + count):
        start = perf_counter_ns()
        outgoing[-1] = turn % 256
        if RANK == 0:
            send(outgoing, 1)
        if is_probed:
            WORLD.Probe(source, tag)
        receive(incoming, source, tag)
        if RANK == 1:
            send(outgoing, 0)
        require(incoming[-1] == turn % 256)
        times.append((perf_counter_ns() - start) / 2)
    return times[warm:]


def mean(one_round: Round, count: int) -> float:
    """The mean time of a round, from one barrier to the next, after a warm-up."""
    for rounds in (count // 4 + 1, count):
        WORLD.Barrier()
        start = perf_counter_ns()
        for turn in range(rounds):
            one_round(turn)
        WORLD.Barrier()
    return (perf_counter_ns() - start) / count


def messages(work: str, size: int, offset: int) -> Round:
    """A message of a stream, a window of them, or an exchange."""
    outgoing, incoming = buffers(size * WINDOW if work == "window" else size, offset)
    own = incoming if RANK else outgoing
    parts = [own[at : at + size] for at in range(0, len(own), size)]

    def one_round(turn: int) -> None:
        outgoing[-1] = turn % 256
        if work == "stream":
            (WORLD.Recv if RANK else WORLD.Send)(own, OTHER)
        elif work == "window":
            start = WORLD.Irecv if RANK else WORLD.Isend
            MPI.Request.Waitall([start(part, OTHER) for part in parts])
        else:
            MPI.Request.Waitall([WORLD.Irecv(incoming, OTHER), WORLD.Isend(outgoing, OTHER)])
        require(incoming[-1] == turn % 256 or RANK == 0 and work != "exchange")

    return one_round


def accesses(work: str, size: int, offset: int, count: int) -> float:
    own, _ = buffers(size, offset)
    window = MPI.Win.Allocate(size, comm=WORLD)
    window.Lock_all(MPI.MODE_NOCHECK)

    def one_round(_turn: int) -> None:
        if RANK == 0 and work == "put":
            window.Put(own, 1)
            window.Flush(1)
        elif RANK == 0:
            window.Get(own, 1)
            window.Flush_local(1)

    nanos = mean(one_round, count)
    window.Unlock_all()
    window.Free()
    return nanos


def collective(work: str, size: int, offset: int) -> Round:
    given, got = ([it, MPI.DOUBLE] for it in buffers(size, offset))
    inputs, outputs = buffers(size * RANKS, offset)
    all_given, all_got = [inputs, MPI.DOUBLE], [outputs, MPI.DOUBLE]
    rooted: dict[str, Callable[[int], object]] = {
        "broadcast": partial(WORLD.Bcast, got),
        "reduce": partial(WORLD.Reduce, given, got, MPI.SUM),
        "gather": partial(WORLD.Gather, given, all_got),
        "gatherv": partial(WORLD.Gatherv, given, all_got),
        "scatter": partial(WORLD.Scatter, all_given, got),
        "scatterv": partial(WORLD.Scatterv, all_given, got),
    }
    others: dict[str, Callable[[], object]] = {
        "barrier": WORLD.Barrier,
        "allreduce": partial(WORLD.Allreduce, given, got),
        "reducescatter": partial(WORLD.Reduce_scatter_block, all_given, got),
        "scan": partial(WORLD.Scan, given, got),
        "allgather": partial(WORLD.Allgather, given, all_got),
        "allgatherv": partial(WORLD.Allgatherv, given, all_got),
        "alltoall": partial(WORLD.Alltoall, all_given, all_got),
        "alltoallv": partial(WORLD.Alltoallv, all_given, all_got),
    }
    if work in rooted:
        return lambda turn: rooted[work](turn % RANKS)
    return lambda _turn: others[work]()


def measure(work: str, size: int, offset: int, count: int) -> list[float]:
    if work in ("latency", "wildcard", "synchronous", "probe"):
        return round_trips(work, size, offset, count)
    if work in ("put", "get"):
        return [accesses(work, size, offset, count)]
    if work in ("stream", "window", "exchange"):
        each = WINDOW if work == "window" else 1
        return [mean(messages(work, max(size, 1), offset), count // each + 1) / each]
    return [mean(collective(work, size, offset), count)]


def main() -> None:
    os.sched_setaffinity(0, {int(sys.argv[1 + RANK % 2])})
    board = WORLD.bcast((os.getpid(), LINE.make_board()))
    require(RANK > 1 or LINE.map_board(*board))
    LINE.line_ns(RANK)
    samples = []
    for task in sys.argv[3:]:
        work, *numbers = task.split(":")
        size, offset, count = map(int, numbers)
        before = LINE.line_ns(RANK)
        # The interpreter makes a short message take several times as long.
        times = measure(work, size, offset, count // 4 + 1 if count > 1000 else count)
        WORLD.Barrier()
        case = {"work": work, "size": size, "offset": offset}
        samples.append(case | {"line_ns": [before, LINE.line_ns(RANK)], "times_ns": times})
    if RANK == 0:
        print(*map(json.dumps, samples), sep="\n", flush=True)


main()
