/* The group's work on MPI, for mpi.c to include. It mirrors measure/groups.rs. */

enum { BARRIER, BROADCAST, REDUCE, ALLREDUCE, REDUCESCATTER, SCAN, GATHER, SCATTER, ALLGATHER, ALLTOALL,
       GATHERV, SCATTERV, ALLGATHERV, ALLTOALLV, GROUP_WORKS, MOST_RANKS = 99 };

static int group_work(const struct task *task) {
    static const char *const names[GROUP_WORKS] = {
        "barrier", "broadcast", "reduce", "allreduce", "reducescatter", "scan", "gather", "scatter",
        "allgather", "alltoall", "gatherv", "scatterv", "allgatherv", "alltoallv"};
    for (int work = 0; work < GROUP_WORKS; work++)
        if (is(task, names[work])) return work;
    return -1;
}

/* Bytes that make a sane double, which differs from the round before. */
static inline size_t addend(size_t round) { return 0x3f + round % 2; }

static inline void check_sums(size_t size, size_t round, int members) {
    if (size == 0) return;
    union { uint64_t bits; double value; } each = {pattern(addend(round))};
    double error = ((volatile double *)incoming)[size / 8 - 1] / each.value - members;
    static void *volatile found;
    if (!is_few_words(size)) found = memchr(incoming, 1, size);
    require(error > -0.5 && error < 0.5, "a sum is wrong");
}

static inline void group_round(int work, int size, size_t round, const int *counts, const int *starts) {
    MPI_Comm all = MPI_COMM_WORLD;
    int root = round % ranks, is_root = rank == root, count = size / 8;
    size_t whole = (size_t)size * ranks;
    switch (work) {
    case BARRIER:
        MPI_Barrier(all);
        return;
    case BROADCAST:
        if (is_root) fill(incoming, size, round);
        MPI_Bcast(incoming, size, MPI_BYTE, root, all);
        return check(incoming, is_root ? 0 : size, round);
    case REDUCE:
        fill(outgoing, size, addend(round));
        MPI_Reduce(outgoing, incoming, count, MPI_DOUBLE, MPI_SUM, root, all);
        return check_sums(is_root ? size : 0, round, ranks);
    case ALLREDUCE:
        fill(outgoing, size, addend(round));
        MPI_Allreduce(outgoing, incoming, count, MPI_DOUBLE, MPI_SUM, all);
        return check_sums(size, round, ranks);
    case REDUCESCATTER:
        fill(outgoing, whole, addend(round));
        MPI_Reduce_scatter_block(outgoing, incoming, count, MPI_DOUBLE, MPI_SUM, all);
        return check_sums(size, round, ranks);
    case SCAN:
        fill(outgoing, size, addend(round));
        MPI_Scan(outgoing, incoming, count, MPI_DOUBLE, MPI_SUM, all);
        return check_sums(size, round, rank + 1);
    case GATHER:
    case GATHERV:
        fill(outgoing, size, round);
        if (work == GATHER) MPI_Gather(outgoing, size, MPI_BYTE, incoming, size, MPI_BYTE, root, all);
        else MPI_Gatherv(outgoing, size, MPI_BYTE, incoming, counts, starts, MPI_BYTE, root, all);
        return check(incoming, is_root ? whole : 0, round);
    case SCATTER:
    case SCATTERV:
        fill(outgoing, is_root ? whole : 0, round);
        if (work == SCATTER) MPI_Scatter(outgoing, size, MPI_BYTE, incoming, size, MPI_BYTE, root, all);
        else MPI_Scatterv(outgoing, counts, starts, MPI_BYTE, incoming, size, MPI_BYTE, root, all);
        return check(incoming, size, round);
    case ALLGATHER:
    case ALLGATHERV:
        fill(outgoing, size, round);
        if (work == ALLGATHER) MPI_Allgather(outgoing, size, MPI_BYTE, incoming, size, MPI_BYTE, all);
        else MPI_Allgatherv(outgoing, size, MPI_BYTE, incoming, counts, starts, MPI_BYTE, all);
        return check(incoming, whole, round);
    default:
        fill(outgoing, whole, round);
        if (work == ALLTOALL) MPI_Alltoall(outgoing, size, MPI_BYTE, incoming, size, MPI_BYTE, all);
        else MPI_Alltoallv(outgoing, counts, starts, MPI_BYTE, incoming, counts, starts, MPI_BYTE, all);
        return check(incoming, whole, round);
    }
}

/* The mean time of an operation, from one barrier to the next. */
static float group_rounds(int work, size_t size, size_t count) {
    int counts[MOST_RANKS], starts[MOST_RANKS];
    require(size * ranks <= INT32_MAX, "MPI's counts reach no further than 2 GiB");
    for (int i = 0; i < ranks; i++) counts[i] = size, starts[i] = i * size;
    MPI_Barrier(MPI_COMM_WORLD);
    uint64_t start = now();
    for (size_t round = 0; round < count; round++) group_round(work, size, round, counts, starts);
    MPI_Barrier(MPI_COMM_WORLD);
    return (float)(now() - start) / count;
}
