/* MPI_THREAD_MULTIPLE: threads that block, compute, and make communicators at once. */
#include "check.h"

#include <pthread.h>
#include <unistd.h>

enum { THREADS = 4, ROUNDS = 60, LONG = 100000 };
static MPI_Comm comms[THREADS];

static void *converse(void *argument) {
    int thread = (intptr_t)argument, *out = calloc(LONG, sizeof(int)), *in = calloc(LONG, sizeof(int)), is_main;
    MPI_Is_thread_main(&is_main);
    CHECK(!is_main);
    for (int round = 0; round < ROUNDS; round++) {
        int count = round % 10 ? 1 : LONG, sum;
        MPI_Request request;
        MPI_Message message;
        MPI_Comm fresh;
        out[count - 1] = round * THREADS + thread;
        MPI_Issend(out, count, MPI_INT, next, thread, WORLD, &request);
        if (round % 2) MPI_Recv(in, count, MPI_INT, MPI_ANY_SOURCE, thread, WORLD, IGNORE);
        else MPI_Mprobe(previous, thread, WORLD, &message, IGNORE), MPI_Mrecv(in, count, MPI_INT, &message, IGNORE);
        for (int is_done = 0; !is_done && round % 3;) MPI_Test(&request, &is_done, IGNORE);
        MPI_Wait(&request, IGNORE);
        CHECK(in[count - 1] == round * THREADS + thread);
        MPI_Comm_split(comms[thread], 0, -me, &fresh);
        MPI_Allreduce(&thread, &sum, 1, MPI_INT, MPI_SUM, fresh);
        CHECK(sum == thread * ranks);
        MPI_Comm_free(&fresh);
    }
    free(out), free(in);
    return NULL;
}

static void threads_converse_at_once(void) {
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) MPI_Comm_dup(WORLD, &comms[i]);
    for (intptr_t i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, converse, (void *)i);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}

/* Each nap is long enough for the main thread to fall asleep in its wait. */
static void *rouse(void *argument) {
    MPI_Request *requests = argument;
    usleep(30000), MPI_Send(&me, 1, MPI_INT, me, 50, WORLD);
    usleep(30000), MPI_Grequest_complete(requests[0]);
    usleep(30000), MPI_Cancel(&requests[1]);
    return NULL;
}

static void a_sleeper_is_roused_by_another_thread(void) {
    MPI_Request requests[2], copies[2];
    MPI_Status status;
    pthread_t thread;
    int number = -1;
    MPI_Grequest_start(NULL, NULL, NULL, NULL, &requests[0]);
    MPI_Irecv(&number, 1, MPI_INT, me, 51, WORLD, &requests[1]);
    pthread_create(&thread, NULL, rouse, memcpy(copies, requests, sizeof copies));
    MPI_Recv(&number, 1, MPI_INT, me, 50, WORLD, IGNORE);
    CHECK(number == me);
    MPI_Wait(&requests[0], IGNORE);
    MPI_Wait(&requests[1], &status);
    MPI_Test_cancelled(&status, &number);
    CHECK(number);
    pthread_join(thread, NULL);
}

int main(void) {
    setenv("LEVEL", "multiple", 1);
    begin();
    /* This goes first, so that the lock's bias ends while its favourite is asleep. */
    a_sleeper_is_roused_by_another_thread();
    threads_converse_at_once();
    a_sleeper_is_roused_by_another_thread();
    return end();
}
