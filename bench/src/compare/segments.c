/* Work on rank 1's window, for mpi.c to include. It mirrors measure/segments.rs. */

enum { PUT, PUTS, GET, FETCHADD, WINDOW_WORKS, HELD = 7 };

static int window_work(const struct task *task) {
    static const char *const names[WINDOW_WORKS] = {"put", "puts", "get", "fetchadd"};
    for (int work = 0; work < WINDOW_WORKS; work++)
        if (is(task, names[work])) return work;
    return -1;
}

static float window_rounds(MPI_Win window, int work, int size, size_t count) {
    uint64_t start = now(), one = 1, before;
    for (size_t round = 0; round < count; round++) {
        if (work == GET) {
            if (size) incoming[size - 1] = 0;
            MPI_Get(incoming, size, MPI_BYTE, 1, 0, size, MPI_BYTE, window);
            MPI_Win_flush_local(1, window);
            check(incoming, size, HELD);
        } else if (work == FETCHADD) {
            MPI_Fetch_and_op(&one, &before, MPI_UINT64_T, 1, 0, MPI_SUM, window);
            MPI_Win_flush_local(1, window);
        } else {
            fill(outgoing, size, round);
            MPI_Put(outgoing, size, MPI_BYTE, 1, 0, size, MPI_BYTE, window);
            /* The buffer is written again in the next round. */
            if (work == PUT) MPI_Win_flush(1, window);
            else MPI_Win_flush_local(1, window);
        }
    }
    MPI_Win_flush(1, window);
    return (float)(now() - start) / count;
}

/* The library allocates the memory, takes no lock, and is told all that it may assume. */
static float on_window(int work, size_t size, size_t count) {
    static const char *const hints[][2] = {{"same_size", "true"}, {"same_disp_unit", "true"},
        {"accumulate_ordering", "none"}, {"accumulate_ops", "same_op"}, {"acc_single_intrinsic", "true"},
        {"alloc_shared_noncontig", "true"}};
    unsigned char *own;
    size_t warm = count / 4 + 1;
    float mean = 0;
    MPI_Info info;
    MPI_Win window;
    if (work == FETCHADD) size = 8;
    MPI_Info_create(&info);
    for (size_t i = 0; i < sizeof hints / sizeof *hints; i++) MPI_Info_set(info, hints[i][0], hints[i][1]);
    MPI_Win_allocate(size, 1, info, MPI_COMM_WORLD, &own, &window);
    MPI_Info_free(&info);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, window);
    fill(own, size, work == GET ? HELD : 0);
    MPI_Win_sync(window);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) window_rounds(window, work, size, warm), mean = window_rounds(window, work, size, count);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_sync(window);
    if (rank == 1 && work == FETCHADD) require(*(uint64_t *)own == warm + count, "an addition was lost");
    else if (rank == 1 && work != GET) check(own, size, count - 1);
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    return mean;
}
