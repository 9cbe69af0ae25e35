/* Point-to-point, round a ring of any size. */
#include "check.h"

/* On each side of every protocol switch. */
static const int SIZES[] = {0, 1, 9, 2000, 9000, 65536, 65537, 700001};
enum { MOST = 700001, SPREAD = 3 };
static int *out, *in;

static void fill(int count, int spread) {
    for (int i = 0; i < count; i++) out[i * spread] = i * 7 + me;
    memset(in, 0xff, (count * SPREAD + 1) * sizeof(int));
}

/* The data is the previous rank's, and nothing else was written. */
static void verify(int count, int spread) {
    for (int i = 0; i <= count * spread; i++)
        CHECK(in[i] == (i % spread || i == count * spread ? -1 : i / spread * 7 + previous));
}

static MPI_Datatype spread_by(int spread) {
    MPI_Datatype type;
    MPI_Type_create_resized(MPI_INT, 0, spread * sizeof(int), &type);
    return committed(type);
}

static void every_mode_moves_every_size_in_every_layout(void) {
    int (*starts[])(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *) = {
        MPI_Isend, MPI_Issend, MPI_Ibsend, MPI_Send_init, MPI_Ssend_init, MPI_Bsend_init};
    MPI_Buffer_attach(MPI_BUFFER_AUTOMATIC, 0);
    for (int mode = 0; mode < LENGTH(starts); mode++)
        for (int size = 0; size < LENGTH(SIZES); size++)
            for (int layouts = 0; layouts < 4; layouts++) {
                int count = SIZES[size], from = layouts & 1 ? 2 : 1, to = layouts & 2 ? SPREAD : 1;
                MPI_Datatype sent = spread_by(from), received = spread_by(to);
                MPI_Request request;
                MPI_Status status;
                fill(count, from);
                starts[mode](out, count, sent, next, mode, WORLD, &request);
                MPI_Type_free(&sent);
                if (mode >= 3) MPI_Start(&request);
                if (size % 2) MPI_Probe(previous, mode, WORLD, IGNORE);
                MPI_Recv(in, count, received, previous, MPI_ANY_TAG, WORLD, &status);
                MPI_Wait(&request, IGNORE);
                CHECK((request != MPI_REQUEST_NULL) == (mode >= 3));
                if (mode >= 3) MPI_Request_free(&request);
                CHECK(status.MPI_SOURCE == previous && status.MPI_TAG == mode && count_of(&status, MPI_INT) == count);
                verify(count, to);
                MPI_Type_free(&received);
            }
    void *buffer;
    int size;
    MPI_Buffer_detach(&buffer, &size);
    CHECK(buffer == MPI_BUFFER_AUTOMATIC);
}

static void a_long_message_is_cut_short_and_spent(void) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int size = 1; size < LENGTH(SIZES); size++)
        for (int way = 0; way < 4; way++) {
            int count = SIZES[size], to = way & 1 ? SPREAD : 1;
            MPI_Datatype type = spread_by(to);
            MPI_Request requests[2];
            MPI_Status statuses[2];
            fill(count, 1);
            if (way & 2) MPI_Irecv(in, count / 2, type, previous, 9, WORLD, &requests[1]);
            MPI_Isend(out, count, MPI_INT, next, 9, WORLD, &requests[0]);
            if (way & 2) {
                FAILS(MPI_ERR_IN_STATUS, MPI_Waitall(2, requests, statuses));
                CHECK(statuses[0].MPI_ERROR == MPI_SUCCESS && class_of(statuses[1].MPI_ERROR) == MPI_ERR_TRUNCATE);
            } else {
                FAILS(MPI_ERR_TRUNCATE, MPI_Recv(in, count / 2, type, previous, 9, WORLD, &statuses[1]));
                FAILS(MPI_SUCCESS, MPI_Wait(&requests[0], IGNORE));
            }
            CHECK(statuses[1].MPI_SOURCE == previous);
            verify(count / 2, to);
            MPI_Type_free(&type);
        }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

static void a_synchronous_send_waits_and_unmatched_requests_cancel(void) {
    MPI_Request requests[2];
    MPI_Status statuses[2];
    int flag;
    MPI_Issend(out, 1, MPI_INT, next, 10, WORLD, &requests[0]);
    MPI_Irecv(in, 1, MPI_INT, previous, 11, WORLD, &requests[1]);
    for (int poll = 0; poll < 100; poll++) {
        int index;
        MPI_Testany(2, requests, &index, &flag, IGNORE);
        CHECK(!flag && index == MPI_UNDEFINED);
    }
    for (int i = 0; i < 2; i++) MPI_Cancel(&requests[i]);
    MPI_Waitall(2, requests, statuses);
    for (int i = 0; i < 2; i++) CHECK(!MPI_Test_cancelled(&statuses[i], &flag) && flag);
}

static void a_matched_message_is_nobody_elses(void) {
    MPI_Message message;
    MPI_Request requests[2];
    int numbers[2] = {1, 2};
    for (int i = 0; i < 2; i++) MPI_Isend(&numbers[i], 1, MPI_INT, next, 12, WORLD, &requests[i]);
    MPI_Mprobe(MPI_ANY_SOURCE, 12, WORLD, &message, IGNORE);
    MPI_Recv(&in[0], 1, MPI_INT, previous, 12, WORLD, IGNORE);
    MPI_Mrecv(&in[1], 1, MPI_INT, &message, IGNORE);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    CHECK(in[0] == 2 && in[1] == 1 && message == MPI_MESSAGE_NULL);
}

static void elements_are_counted_in_a_partial_item(void) {
    int lens[] = {2, 1}, elements;
    MPI_Aint places[] = {0, 16};
    MPI_Datatype types[] = {MPI_SHORT, MPI_DOUBLE}, mixed;
    MPI_Status status;
    MPI_Type_create_struct(2, lens, places, types, &mixed);
    MPI_Type_commit(&mixed);
    const int expected[] = {0, 1, 2, MPI_UNDEFINED, MPI_UNDEFINED, MPI_UNDEFINED, 3, 4};
    for (int i = 0; i < LENGTH(expected); i++) {
        MPI_Sendrecv(out, 2 * i, MPI_PACKED, next, 15, in, 2, mixed, previous, 15, WORLD, &status);
        MPI_Get_elements(&status, mixed, &elements);
        CHECK(elements == expected[i] && count_of(&status, mixed) == (i % 6 ? MPI_UNDEFINED : i / 6));
    }
}

static void freed_requests_still_deliver(void) {
    MPI_Datatype type = spread_by(SPREAD);
    MPI_Request request;
    fill(9000, 1);
    for (int i = 0; i < 90; i++) {
        MPI_Irecv(in + i * 100 * SPREAD, 100, type, previous, 13, WORLD, &request);
        MPI_Request_free(&request);
        MPI_Issend(out + i * 100, 100, MPI_INT, next, 13, WORLD, &request);
        MPI_Request_free(&request);
    }
    MPI_Type_free(&type);
    MPI_Sendrecv(NULL, 0, MPI_INT, next, 13, NULL, 0, MPI_INT, previous, 13, WORLD, IGNORE);
    verify(9000, SPREAD);
}

static void library_memory_is_aligned_and_can_be_sent(void) {
    MPI_Info hints;
    int *own = out;
    MPI_Info_create(&hints);
    MPI_Info_set(hints, "mpi_minimum_memory_alignment", "65536");
    MPI_Alloc_mem(MOST * sizeof(int), hints, &out);
    CHECK((uintptr_t)out % 65536 == 0);
    for (int to = 1; to <= SPREAD; to += SPREAD - 1) {
        fill(MOST, 1);
        MPI_Sendrecv(out, MOST, MPI_INT, next, 14, in, MOST, spread_by(to), previous, 14, WORLD, IGNORE);
        verify(MOST, to);
    }
    MPI_Sendrecv_replace(out, MOST, MPI_INT, next, 14, previous, 14, WORLD, IGNORE);
    CHECK(out[MOST - 1] == (MOST - 1) * 7 + previous);
    MPI_Free_mem(out);
    out = own;
}

int main(void) {
    begin();
    out = malloc(MOST * 2 * sizeof(int));
    in = malloc((MOST * SPREAD + 1) * sizeof(int));
    every_mode_moves_every_size_in_every_layout();
    a_long_message_is_cut_short_and_spent();
    a_synchronous_send_waits_and_unmatched_requests_cancel();
    a_matched_message_is_nobody_elses();
    elements_are_counted_in_a_partial_item();
    freed_requests_still_deliver();
    library_memory_is_aligned_and_can_be_sent();
    return end();
}
