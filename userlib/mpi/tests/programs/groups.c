/* What comparing with another library cannot show: the MPIX_ calls, and corners of the standard. */
#include "check.h"
#include <stddef.h>

enum { MOST = 8 };

static void concatenations_and_speeches(void) {
    int own[MOST], all[MOST * MOST], speakers[MOST], count;
    MPI_Count counts[MOST];
    for (int i = 0; i < me; i++) own[i] = 10 * me + i;
    MPIX_Concat(own, me, MPI_INT, all, LENGTH(all), MPI_INT, counts, WORLD);
    for (int rank = 0, at = 0; rank < ranks; rank++) {
        CHECK(counts[rank] == rank);
        for (int i = 0; i < rank; i++) CHECK(all[at++] == 10 * rank + i);
    }
    MPIX_Scale(me % 2 == 0, speakers, &count, WORLD);
    CHECK(count == (ranks + 1) / 2 && speakers[count - 1] == 2 * (count - 1));
    MPIX_Speak(me % 2, &me, 1, MPI_INT, all, MOST, MPI_INT, counts, speakers, &count, WORLD);
    CHECK(count == ranks / 2);
    for (int i = 0; i < count; i++) CHECK(speakers[i] == 2 * i + 1 && counts[i] == 1 && all[i] == speakers[i]);
}

static void overlays(void) {
    int number, votes[2], holders[2];
    double values[2] = {me, -1}, edges[2] = {0, 1}, skew = -1;
    short sum = me + 1;
    MPI_Count bins[3];
    MPIX_Count(me > 0, &number, WORLD);
    CHECK(number == ranks - 1);
    MPIX_Vote(me == 0 ? MPI_UNDEFINED : me % 2, 2, votes, WORLD);
    CHECK(votes[0] == (ranks - 1) / 2 && votes[1] == ranks / 2);
    MPIX_Elect(1, me - 1, &number, WORLD);
    CHECK(number == ranks - 1);
    MPIX_Elect(0, 0, &number, WORLD);
    CHECK(number == MPI_UNDEFINED);
    MPIX_Histogram(values, 2, MPI_DOUBLE, edges, 2, bins, WORLD);
    CHECK(bins[0] == ranks && bins[1] == 1 && bins[2] == ranks - 1);
    MPIX_Signed_sum(&sum, 1, MPI_SHORT, me == 0 ? 1 : -1, WORLD);
    CHECK(sum == 2 - ranks * (ranks + 1) / 2);
    MPIX_Max_with_rank(values, 2, MPI_DOUBLE, holders, WORLD);
    CHECK(values[0] == ranks - 1 && holders[0] == ranks - 1 && values[1] == -1 && holders[1] == 0);
    number = -me;
    MPIX_Min_with_rank(&number, 1, MPI_INT, holders, WORLD);
    CHECK(number == 1 - ranks && holders[0] == ranks - 1);
    MPIX_Metronome_start(WORLD), MPIX_Metronome_release(WORLD), MPIX_Metronome_skew(WORLD, &skew);
    CHECK(ranks == 1 ? skew == 0 : skew >= 0);
}

static void persistent_collectives_start_in_any_order(void) {
    MPI_Request requests[2];
    int number, sum, most;
    MPI_Allreduce_init(&number, &sum, 1, MPI_INT, MPI_SUM, WORLD, MPI_INFO_NULL, &requests[0]);
    MPI_Allreduce_init(&me, &most, 1, MPI_INT, MPI_MAX, WORLD, MPI_INFO_NULL, &requests[1]);
    for (number = 0; number < 4; number++) {
        MPI_Start(&requests[me % 2]), MPI_Start(&requests[1 - me % 2]);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        CHECK(sum == number * ranks && most == ranks - 1);
    }
    MPI_Request_free(&requests[0]), MPI_Request_free(&requests[1]);
}

static void add_ends(void *left, void *right, int *count, MPI_Datatype *type) {
    MPI_Aint start, extent;
    MPI_Type_get_extent(*type, &start, &extent);
    for (int *a = left, *b = right, i = 0; i < *count; i++, a += extent / 4, b += extent / 4) b[0] += a[0], b[2] += a[2];
}

static void a_collective_outlives_its_handles_and_moves_in_other_calls(void) {
    MPI_Comm comm;
    MPI_Datatype ends;
    MPI_Op op;
    MPI_Request request;
    int numbers[3] = {1, -1, 2}, token;
    MPI_Comm_dup(WORLD, &comm), MPI_Op_create(add_ends, 1, &op), MPI_Type_vector(2, 1, 2, MPI_INT, &ends);
    MPI_Iallreduce(MPI_IN_PLACE, numbers, 1, ends = committed(ends), op, comm, &request);
    MPI_Comm_free(&comm), MPI_Op_free(&op), MPI_Type_free(&ends);
    if (me > 0) MPI_Recv(&token, 1, MPI_INT, previous, 0, WORLD, IGNORE);
    MPI_Wait(&request, IGNORE);
    if (next > 0) MPI_Send(&me, 1, MPI_INT, next, 0, WORLD);
    CHECK(numbers[0] == ranks && numbers[1] == -1 && numbers[2] == 2 * ranks);
}

/* Only `key` is in the datatype, whose extent is the struct's. */
struct record { char before[3000]; int key; char after[3000]; };

static void keep_larger(void *left, void *right, int *count, MPI_Datatype *type) {
    struct record *a = left, *b = right;
    (void)type;
    for (int i = 0; i < *count; i++)
        if (a[i].key >= b[i].key) b[i] = a[i];
}

static void an_operator_may_assign_whole_structs(void) {
    static struct record records[2];
    MPI_Datatype key, record;
    MPI_Op op;
    MPI_Type_create_hindexed_block(1, 1, (MPI_Aint[]){offsetof(struct record, key)}, MPI_INT, &key);
    MPI_Type_create_resized(key, 0, sizeof *records, &record);
    MPI_Op_create(keep_larger, 1, &op);
    records[0].key = me, records[1].key = -me;
    MPI_Allreduce(MPI_IN_PLACE, records, 2, record = committed(record), op, WORLD);
    CHECK(records[0].key == ranks - 1 && records[1].key == 0);
    MPI_Op_free(&op), MPI_Type_free(&key), MPI_Type_free(&record);
}

static void a_constant_buffer_can_be_broadcast(void) {
    static const int constant[3] = {7, 8, 9};
    int copy[3] = {0};
    MPI_Datatype ends;
    MPI_Type_vector(2, 1, 2, MPI_INT, &ends);
    MPI_Bcast(me == 0 ? (void *)constant : copy, 1, committed(ends), 0, WORLD);
    CHECK(me == 0 || (copy[0] == 7 && copy[1] == 0 && copy[2] == 9));
    MPI_Bcast(me == 0 ? (void *)constant : copy, 3, MPI_INT, 0, WORLD);
    CHECK(me == 0 || copy[1] == 8);
}

static void communicators_do_not_run_out(void) {
    static MPI_Comm comms[1000];
    for (int i = 0; i < LENGTH(comms); i++) MPI_Comm_dup(i ? comms[i - 1] : WORLD, &comms[i]);
    for (int i = 0; i < LENGTH(comms); i++) MPI_Send(&i, 1, MPI_INT, next, 0, comms[i]);
    for (int i = LENGTH(comms) - 1, number; i >= 0; i--) {
        MPI_Recv(&number, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, comms[i], IGNORE);
        CHECK(number == i);
        MPI_Comm_free(&comms[i]);
    }
}

static void ranks_may_leave_out_buffers_that_they_do_not_use(void) {
    int one = 1, before = 0, periodic = 1, heard[2];
    MPI_Exscan(&one, me ? &before : NULL, 1, MPI_INT, MPI_SUM, WORLD);
    CHECK(before == me && one == 1);

    MPI_Comm ring, lonely;
    MPI_Cart_create(WORLD, 1, &ranks, &periodic, 0, &ring);
    MPI_Allreduce(me ? &one : NULL, me ? &before : NULL, 0, MPI_INT, MPI_SUM, ring);
    MPI_Neighbor_allgather(&me, 1, MPI_INT, heard, 1, MPI_INT, ring);
    CHECK(heard[0] == previous && heard[1] == next);

    MPI_Dist_graph_create_adjacent(WORLD, 0, NULL, MPI_UNWEIGHTED, 0, NULL, MPI_UNWEIGHTED, MPI_INFO_NULL, 0, &lonely);
    MPI_Neighbor_alltoall(NULL, 1, MPI_INT, NULL, 1, MPI_INT, lonely);
    MPI_Neighbor_allgather(NULL, 1, MPI_INT, NULL, 1, MPI_INT, lonely);
    MPI_Comm_free(&ring);
    MPI_Comm_free(&lonely);
}

/* A profiler's wrapper, as a tool would define it. */
static int barriers;

int MPI_Barrier(MPI_Comm comm) {
    barriers++;
    return PMPI_Barrier(comm);
}

int main(void) {
    begin();
    CHECK(ranks <= MOST);
    concatenations_and_speeches();
    overlays();
    persistent_collectives_start_in_any_order();
    a_collective_outlives_its_handles_and_moves_in_other_calls();
    an_operator_may_assign_whole_structs();
    a_constant_buffer_can_be_broadcast();
    communicators_do_not_run_out();
    ranks_may_leave_out_buffers_that_they_do_not_use();
    MPI_Barrier(WORLD);
    CHECK(barriers == 1);

    int last_words = -1;
    MPI_Request freed;
    MPI_Irecv(&last_words, 1, MPI_INT, previous, 9, WORLD, &freed);
    MPI_Request_free(&freed);
    MPI_Send(&me, 1, MPI_INT, next, 9, WORLD);
    return end() || last_words != previous;
}
