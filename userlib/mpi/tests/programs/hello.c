/* Passes a number round the ranks. It is C++ too. */
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv) {
    int me, ranks, heard, len, *application, has_application;
    char library[MPI_MAX_LIBRARY_VERSION_STRING];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &me);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    MPI_Sendrecv(&me, 1, MPI_INT, (me + 1) % ranks, 0, &heard, 1, MPI_INT, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    MPI_Get_library_version(library, &len);
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_APPNUM, &application, &has_application);
    printf("%.7s: %d of %d heard %d in program %d [%s]\n", library, me, ranks, heard,
           has_application ? *application : -1, argc > 1 ? argv[1] : "");
    return MPI_Finalize();
}
