/* Bad arguments give the standard's error classes, and leave the library usable. */
#include "check.h"

#include <limits.h>

static int numbers[4], number, flag, handled;
static MPI_Request request;

static void bad_point_to_point(void) {
    MPI_Datatype uncommitted;
    MPI_Message message = MPI_MESSAGE_NULL;
    MPI_Type_contiguous(2, MPI_INT, &uncommitted);
    FAILS(MPI_ERR_COMM, MPI_Send(numbers, 1, MPI_INT, 0, 0, MPI_COMM_NULL));
    FAILS(MPI_ERR_COUNT, MPI_Send(numbers, -1, MPI_INT, 0, 0, WORLD));
    FAILS(MPI_ERR_COUNT, MPI_Send_c(numbers, INT64_MAX, MPI_INT, 0, 0, WORLD));
    FAILS(MPI_ERR_TYPE, MPI_Send(numbers, 1, MPI_DATATYPE_NULL, 0, 0, WORLD));
    FAILS(MPI_ERR_TYPE, MPI_Send(numbers, 1, uncommitted, 0, 0, WORLD));
    FAILS(MPI_ERR_RANK, MPI_Send(numbers, 1, MPI_INT, ranks, 0, WORLD));
    FAILS(MPI_ERR_RANK, MPI_Send(numbers, 1, MPI_INT, MPI_ANY_SOURCE, 0, WORLD));
    FAILS(MPI_ERR_TAG, MPI_Send(numbers, 1, MPI_INT, 0, MPI_ANY_TAG, WORLD));
    FAILS(MPI_ERR_BUFFER, MPI_Send(NULL, 1, MPI_INT, 0, 0, WORLD));
    FAILS(MPI_ERR_BUFFER, MPI_Send(MPI_IN_PLACE, 1, MPI_INT, 0, 0, WORLD));
    FAILS(MPI_ERR_BUFFER, MPI_Bsend(numbers, 1, MPI_INT, 0, 0, WORLD));
    FAILS(MPI_ERR_RANK, MPI_Recv(numbers, 1, MPI_INT, -7, 0, WORLD, IGNORE));
    FAILS(MPI_ERR_TAG, MPI_Irecv(numbers, 1, MPI_INT, 0, -7, WORLD, &request));
    FAILS(MPI_ERR_ARG, MPI_Irecv(numbers, 1, MPI_INT, 0, 0, WORLD, NULL));
    FAILS(MPI_ERR_REQUEST, MPI_Mrecv(numbers, 1, MPI_INT, &message, IGNORE));
    FAILS(MPI_ERR_COUNT, MPI_Waitall(-1, &request, MPI_STATUSES_IGNORE));
    FAILS(MPI_ERR_BASE, MPI_Free_mem(numbers));
    FAILS(MPI_ERR_NO_MEM, MPI_Alloc_mem(INTPTR_MAX, MPI_INFO_NULL, &message));
    MPI_Recv_init(numbers, 1, MPI_INT, 0, 0, WORLD, &request);
    MPI_Start(&request);
    FAILS(MPI_ERR_REQUEST, MPI_Start(&request));
    MPI_Cancel(&request), MPI_Wait(&request, IGNORE), MPI_Request_free(&request);
    /* With other threads, one of them could still send it. */
    if (!getenv("LEVEL")) FAILS(MPI_ERR_OTHER, MPI_Recv(numbers, 1, MPI_INT, 0, 0, MPI_COMM_SELF, IGNORE));
}

static void bad_collectives(void) {
    double real = 1;
    int minus[8] = {-1, -1, -1, -1, -1, -1, -1, -1};
    FAILS(MPI_ERR_ROOT, MPI_Bcast(numbers, 1, MPI_INT, ranks, WORLD));
    FAILS(MPI_ERR_ROOT, MPI_Reduce(numbers, &number, 1, MPI_INT, MPI_SUM, MPI_ROOT, WORLD));
    FAILS(MPI_ERR_OP, MPI_Allreduce(numbers, &number, 1, MPI_INT, MPI_OP_NULL, WORLD));
    FAILS(MPI_ERR_OP, MPI_Allreduce(numbers, &number, 1, MPI_INT, MPI_MINLOC, WORLD));
    FAILS(MPI_ERR_OP, MPI_Allreduce(MPI_IN_PLACE, &real, 1, MPI_DOUBLE, MPI_BAND, WORLD));
    FAILS(MPI_ERR_COUNT, MPI_Allgatherv(numbers, 1, MPI_INT, numbers, minus, minus, MPI_INT, WORLD));
    FAILS(MPI_ERR_ARG, MPI_Allgatherv(numbers, 1, MPI_INT, numbers, NULL, NULL, MPI_INT, WORLD));
    FAILS(MPI_ERR_TOPOLOGY, MPI_Neighbor_allgather(numbers, 1, MPI_INT, numbers, 1, MPI_INT, WORLD));
    if (ranks > 1) FAILS(MPI_ERR_NOT_SAME, MPI_Allreduce(MPI_IN_PLACE, numbers, 1 + me % 2, MPI_INT, MPI_SUM, WORLD));
    /* Each takes itself for the root and may run ahead, so either call tells it. */
    int at_once = MPI_Bcast(numbers, 1, MPI_INT, me, WORLD), later = MPI_Barrier(WORLD);
    if (ranks > 1) FAILS(MPI_ERR_NOT_SAME, at_once + later);
}

static void bad_objects(void) {
    MPI_Comm comm = WORLD;
    MPI_Datatype type = MPI_INT;
    MPI_Group group;
    MPI_File file;
    int twice[2] = {0, 0}, lens[2] = {2, 0}, too_many = ranks + 1;
    MPI_Comm_group(WORLD, &group);
    FAILS(MPI_ERR_COMM, MPI_Comm_free(&comm));
    FAILS(MPI_ERR_TYPE, MPI_Type_free(&type));
    FAILS(MPI_ERR_COUNT, MPI_Type_contiguous(-1, MPI_INT, &type));
    FAILS(MPI_ERR_VALUE_TOO_LARGE, MPI_Type_vector_c(INT64_MAX, 2, INT64_MAX, MPI_INT, &type));
    FAILS(MPI_ERR_ARG, MPI_Type_create_subarray(1, lens, lens, lens, MPI_ORDER_C, MPI_INT, &type));
    FAILS(MPI_ERR_TRUNCATE, MPI_Pack(numbers, 2, MPI_INT, &number, sizeof number, &twice[0], WORLD));
    FAILS(MPI_ERR_RANK, MPI_Group_incl(group, 2, twice, &group));
    FAILS(MPI_ERR_ARG, MPI_Comm_split(WORLD, -5, 0, &comm));
    FAILS(MPI_ERR_DIMS, MPI_Dims_create(7, 2, lens));
    FAILS(MPI_ERR_ARG, MPI_Cart_create(WORLD, 1, &too_many, twice, 0, &comm));
    FAILS(MPI_ERR_KEYVAL, MPI_Comm_set_attr(WORLD, MPI_TAG_UB, NULL));
    FAILS(MPI_ERR_UNSUPPORTED_OPERATION, MPI_Close_port("none"));
    FAILS(MPI_ERR_UNSUPPORTED_OPERATION, MPI_File_open(WORLD, "none", MPI_MODE_RDONLY, MPI_INFO_NULL, &file));
}

/* Freed handles, handles of other kinds, and noise. */
static void bad_handles(void) {
    MPI_Comm comm, freed_comm;
    MPI_Datatype type, freed_type;
    MPI_Comm_dup(WORLD, &comm), freed_comm = comm, MPI_Comm_free(&comm);
    MPI_Type_dup(MPI_INT, &type), freed_type = type, MPI_Type_free(&type);
    void *bad[] = {freed_comm, freed_type, NULL, numbers, (void *)-1, (void *)0x7fffffff, MPI_WIN_NULL};
    for (int i = 0; i < LENGTH(bad); i++) {
        request = bad[i];
        FAILS(MPI_ERR_COMM, MPI_Barrier(bad[i]));
        FAILS(MPI_ERR_TYPE, MPI_Type_size(bad[i], &number));
        FAILS(MPI_ERR_GROUP, MPI_Group_size(bad[i], &number));
        FAILS(MPI_ERR_OP, MPI_Reduce_local(numbers, &number, 1, MPI_INT, bad[i]));
        FAILS(MPI_ERR_INFO, MPI_Info_get_nkeys(bad[i], &number));
        FAILS(MPI_ERR_ERRHANDLER, MPI_Comm_set_errhandler(WORLD, bad[i]));
        FAILS(MPI_ERR_REQUEST, MPI_Wait(&request, IGNORE));
        FAILS(MPI_ERR_REQUEST, MPI_Testany(1, &request, &number, &flag, IGNORE));
    }
}

static void count_errors(MPI_Comm *comm, int *code, ...) {
    MPI_Comm_size(*comm, &number);
    handled += *comm != WORLD && *code == MPI_ERR_RANK;
}

static void send_from_an_operator(void *left, void *right, int *count, MPI_Datatype *type) {
    (void)right;
    FAILS(MPI_ERR_OTHER, MPI_Send(left, *count, *type, 0, 0, WORLD));
    handled++;
}

static void callbacks_and_texts(void) {
    MPI_Comm parent, child;
    MPI_Errhandler handler;
    MPI_Op op;
    char text[MPI_MAX_ERROR_STRING];
    MPI_Comm_dup(WORLD, &parent);
    MPI_Comm_create_errhandler(count_errors, &handler);
    MPI_Comm_set_errhandler(parent, handler);
    MPI_Errhandler_free(&handler);
    MPI_Comm_split(parent, 0, 0, &child);
    MPI_Comm_free(&parent);
    MPI_Error_string(MPI_Send(numbers, 1, MPI_INT, 99, 0, child), text, &number);
    CHECK(handled == 1 && strstr(text, "MPI_Send: there is no rank 99"));
    MPI_Op_create(send_from_an_operator, 1, &op);
    MPI_Reduce_local(numbers, &number, 1, MPI_INT, op);
    CHECK(handled == 2);
}

int main(void) {
    begin();
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    bad_point_to_point();
    bad_collectives();
    bad_objects();
    bad_handles();
    callbacks_and_texts();
    FAILS(MPI_SUCCESS, MPI_Allreduce(&me, &number, 1, MPI_INT, MPI_MAX, WORLD));
    CHECK(number == ranks - 1);
    return end();
}
