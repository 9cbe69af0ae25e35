/* The ways for a job to end badly: endings WAY. The last rank does it, while the others wait. */
#include "check.h"

#include <signal.h>

static void abort_from_an_operator(void *left, void *right, int *count, MPI_Datatype *type) {
    (void)left, (void)right, (void)count, (void)type;
    MPI_Abort(WORLD, 9);
}

int main(int argc, char **argv) {
    const char *way = argv[argc - 1];
    MPI_Comm survivors;
    MPI_Op op;
    int number = 0;
    if (!strcmp(way, "early")) MPI_Barrier(WORLD);
    begin();
    if (!strcmp(way, "late")) MPI_Finalize(), MPI_Barrier(WORLD);
    if (!strcmp(way, "operator")) {
        MPI_Op_create(abort_from_an_operator, 1, &op);
        MPI_Allreduce(MPI_IN_PLACE, &number, 1, MPI_INT, op, WORLD);
    }
    if (!strcmp(way, "survive")) MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Barrier(WORLD);
    if (me == ranks - 1) {
        printf("last words");
        if (!strcmp(way, "abort")) MPI_Abort(WORLD, 42);
        if (!strcmp(way, "fatal")) MPI_Send(&number, 1, MPI_INT, 99, 0, WORLD);
        if (!strcmp(way, "kill")) raise(SIGKILL);
        if (!strcmp(way, "port")) MPI_Close_port("none");
        _Exit(0);
    }
    FAILS(MPI_ERR_PROC_ABORTED, MPI_Recv(&number, 1, MPI_INT, ranks - 1, 0, WORLD, IGNORE));
    FAILS(MPI_ERR_PROC_ABORTED, MPI_Barrier(WORLD));
    FAILS(MPI_SUCCESS, MPIX_Comm_shrink(WORLD, &survivors));
    FAILS(MPI_SUCCESS, MPIX_Count(1, &number, survivors));
    CHECK(number == ranks - 1);
    return end();
}
