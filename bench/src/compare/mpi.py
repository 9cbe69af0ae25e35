"""The benchmark's round trips through mpi4py, with the arguments and output of mpi.c."""

import json
import os
import sys
import time

from mpi4py import MPI

WORLD = MPI.COMM_WORLD


def round_trips(size: int, count: int) -> list[float]:
    """Half of each round trip, in nanoseconds."""
    outgoing, incoming = bytearray(max(size, 1)), bytearray(max(size, 1))
    send, receive, rank = WORLD.Send, WORLD.Recv, WORLD.rank
    times = []
    for turn in range(count):
        start = time.perf_counter_ns()
        outgoing[-1] = turn % 256
        if rank == 0:
            send(outgoing, 1)
        receive(incoming, 1 - rank)
        if rank == 1:
            send(outgoing, 0)
        if incoming[-1] != turn % 256:
            WORLD.Abort(1)
        times.append((time.perf_counter_ns() - start) / 2)
    return times


def main() -> None:
    os.sched_setaffinity(0, {int(sys.argv[1 + WORLD.rank])})
    for task in sys.argv[3:]:
        work, size, count = task.split(":")
        round_trips(int(size), int(count) // 4)
        times = round_trips(int(size), int(count))
        if WORLD.rank == 0:
            sample = {"work": work, "size": int(size), "line_ns": [0, 0], "times_ns": times}
            print(json.dumps(sample), flush=True)


main()
