/* Counts past what an int holds, between two ranks. */
#include "check.h"

int main(void) {
    begin();
    MPI_Count len = (1ll << 31) + 8, count;
    unsigned char *bytes = calloc(len, 1);
    MPI_Datatype all;
    MPI_Status status;
    int size;
    CHECK(bytes && ranks == 2);
    MPI_Type_contiguous_c(len, MPI_BYTE, &all);
    MPI_Type_size(all = committed(all), &size);
    CHECK(size == MPI_UNDEFINED);
    if (me == 0) {
        bytes[len - 1] = 5;
        MPI_Send(bytes, 1, all, 1, 0, WORLD);
    } else {
        MPI_Recv_c(bytes, len, MPI_BYTE, 0, 0, WORLD, &status);
        MPI_Get_count_c(&status, MPI_BYTE, &count);
        CHECK(count == len && count_of(&status, MPI_BYTE) == MPI_UNDEFINED && bytes[len - 1] == 5);
        bytes[len - 2] = 6;
    }
    MPI_Allreduce_c(MPI_IN_PLACE, bytes, len, MPI_UINT8_T, MPI_SUM, WORLD);
    CHECK(bytes[len - 1] == 10 && bytes[len - 2] == 6 && bytes[0] == 0);
    return end();
}
