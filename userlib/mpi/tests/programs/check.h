/* What the test programs share. Each runs its cases in order, and ends the job at the first fault. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
#define IGNORE MPI_STATUS_IGNORE
#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))

#define CHECK(condition)                                                                \
    do {                                                                                \
        if (!(condition)) {                                                             \
            fprintf(stderr, "%s:%d: rank %d: %s\n", __FILE__, __LINE__, me, #condition); \
            MPI_Abort(WORLD, 1);                                                        \
        }                                                                               \
    } while (0)

#define FAILS(class, call) CHECK(class_of(call) == (class))

static int me, ranks, next, previous;

static inline int class_of(int code) {
    MPI_Error_class(code, &code);
    return code;
}

static inline int count_of(const MPI_Status *status, MPI_Datatype type) {
    int count;
    MPI_Get_count(status, type, &count);
    return count;
}

static inline MPI_Datatype committed(MPI_Datatype type) {
    MPI_Type_commit(&type);
    return type;
}

/* The variable LEVEL=multiple raises the thread level. */
static inline void begin(void) {
    int level = getenv("LEVEL") ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, provided;
    MPI_Init_thread(NULL, NULL, level, &provided);
    MPI_Comm_rank(WORLD, &me);
    MPI_Comm_size(WORLD, &ranks);
    CHECK(provided >= level);
    next = (me + 1) % ranks;
    previous = (me + ranks - 1) % ranks;
}

static inline int end(void) {
    MPI_Finalize();
    printf("passed\n");
    return 0;
}
