/* A program with the values that Intel MPI 2021's header has in place of the standard's. */
#include "check.h"

#define INTEL_ERRORS_RETURN ((MPI_Errhandler)0x142)
#define INTEL_UNIVERSE_SIZE 505

int main(void) {
    int *size, is_set;
    begin();
    MPI_Comm_set_errhandler(WORLD, INTEL_ERRORS_RETURN);
    FAILS(MPI_ERR_RANK, MPI_Send(&me, 1, MPI_INT, ranks, 0, WORLD));
    MPI_Comm_get_attr(WORLD, INTEL_UNIVERSE_SIZE, &size, &is_set);
    CHECK(is_set && *size == ranks);
    return end();
}
