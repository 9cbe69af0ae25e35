/* The group's work on MPI, for mpi.c to include. It mirrors measure/groups.rs. */

enum { BARRIER, BROADCAST, REDUCE, ALLREDUCE, REDUCESCATTER, SCAN, GATHER, SCATTER, ALLGATHER, ALLTOALL,
       GATHERV, SCATTERV, ALLGATHERV, ALLTOALLV, INCAST, EVERYONE, GROUP_WORKS, MOST_RANKS = 99 };

static int group_work(const struct task *task) {
    static const char *const names[GROUP_WORKS] = {
        "barrier", "broadcast", "reduce", "allreduce", "reducescatter", "scan", "gather", "scatter",
        "allgather", "alltoall", "gatherv", "scatterv", "allgatherv", "alltoallv", "incast", "everyone"};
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
    if (!is_few_words(incoming, size)) found = memchr(incoming, 1, size);
    require(error > -0.5 && error < 0.5, "a sum is wrong");
}

static void incast(int size) {
    if (rank != 0) {
        fill(outgoing, size, rank);
        MPI_Send(outgoing, size, MPI_BYTE, 0, 1, MPI_COMM_WORLD);
    }
    for (int i = 1; rank == 0 && i < ranks; i++) {
        MPI_Status status;
        MPI_Recv(incoming, size, MPI_BYTE, MPI_ANY_SOURCE, 1, MPI_COMM_WORLD, &status);
        check(incoming, size, status.MPI_SOURCE);
    }
}

static void everyone(size_t size, size_t round) {
    MPI_Request requests[2 * MOST_RANKS], *next = requests;
    fill(outgoing, size * (ranks - 1), round);
    for (int i = 1; i < ranks; i++)
        MPI_Irecv(incoming + (i - 1) * size, size, MPI_BYTE, (rank + ranks - i) % ranks, 1, MPI_COMM_WORLD, next++);
    for (int i = 1; i < ranks; i++)
        MPI_Isend(outgoing + (i - 1) * size, size, MPI_BYTE, (rank + i) % ranks, 1, MPI_COMM_WORLD, next++);
    MPI_Waitall(next - requests, requests, MPI_STATUSES_IGNORE);
    check(incoming, size * (ranks - 1), round);
}

static inline void group_round(int work, int size, size_t round, const int *counts, const int *starts) {
    MPI_Comm all = MPI_COMM_WORLD;
    int root = round % ranks, is_root = rank == root, count = size / 8;
    size_t whole = (size_t)size * ranks;
    switch (work) {
    case BARRIER:
        MPI_Barrier(all);
        return;
    case INCAST:
        return incast(size);
    case EVERYONE:
        return everyone(size, round);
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
