/* One-sided communication. With "exclusive" or "shared", the last rank dies holding such a lock. */
#include "check.h"

#include <complex.h>
#include <pthread.h>
#include <stdint.h>

enum { CREATE, CREATE_ON_ALLOC_MEM, ALLOCATE, DYNAMIC, SHARED, FLAVOURS };
enum { ITEMS = 100000, ROUNDS = 40 };

/* A window of ITEMS doubles, whose displacements count bytes from each rank's `starts`. */
typedef struct {
    MPI_Win win;
    double *own;
    MPI_Aint starts[16];
    int flavour;
} Window;

static int is_on_one_host(void) {
    MPI_Comm host;
    int size;
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_size(host, &size);
    MPI_Comm_free(&host);
    return size == ranks;
}

static Window make(int flavour) {
    Window w = {.flavour = flavour};
    MPI_Aint bytes = ITEMS * sizeof(double), start = 0;
    if (flavour == CREATE || flavour == DYNAMIC) w.own = malloc(bytes);
    if (flavour == CREATE_ON_ALLOC_MEM) MPI_Alloc_mem(bytes, MPI_INFO_NULL, &w.own);
    if (flavour <= CREATE_ON_ALLOC_MEM) MPI_Win_create(w.own, bytes, 1, MPI_INFO_NULL, WORLD, &w.win);
    if (flavour == ALLOCATE) MPI_Win_allocate(bytes, 1, MPI_INFO_NULL, WORLD, &w.own, &w.win);
    if (flavour == SHARED) MPI_Win_allocate_shared(bytes, 1, MPI_INFO_NULL, WORLD, &w.own, &w.win);
    if (flavour == DYNAMIC) {
        MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &w.win);
        MPI_Win_attach(w.win, w.own, bytes);
        MPI_Get_address(w.own, &start);
    }
    MPI_Allgather(&start, 1, MPI_AINT, w.starts, 1, MPI_AINT, WORLD);
    return w;
}

static void clear(Window *w) {
    MPI_Barrier(WORLD);
    memset(w->own, 0, ITEMS * sizeof(double));
    MPI_Barrier(WORLD);
}

static void end_window(Window *w) {
    CHECK(MPI_Win_free(&w->win) == MPI_SUCCESS && w->win == MPI_WIN_NULL);
    if (w->flavour == CREATE || w->flavour == DYNAMIC) free(w->own);
    if (w->flavour == CREATE_ON_ALLOC_MEM) MPI_Free_mem(w->own);
}

static double ours[ITEMS], found[ITEMS];

static void fences_with_layouts_on_either_side(Window *w) {
    MPI_Datatype thirds, halves;
    int count = 3000;
    MPI_Type_vector(count, 1, 3, MPI_DOUBLE, &thirds);
    MPI_Type_vector(count / 2, 2, 4, MPI_DOUBLE, &halves);
    thirds = committed(thirds), halves = committed(halves);
    for (int i = 0; i < ITEMS; i++) ours[i] = me * 1e6 + i;
    MPI_Win_fence(MPI_MODE_NOPRECEDE, w->win);
    MPI_Put(ours, ITEMS, MPI_DOUBLE, next, w->starts[next], ITEMS, MPI_DOUBLE, w->win);
    MPI_Win_fence(0, w->win);
    for (int i = 0; i < ITEMS; i++) CHECK(w->own[i] == previous * 1e6 + i);
    MPI_Get(found, ITEMS, MPI_DOUBLE, next, w->starts[next], ITEMS, MPI_DOUBLE, w->win);
    MPI_Win_fence(0, w->win);
    CHECK(!memcmp(found, ours, sizeof ours));
    clear(w);
    MPI_Put(ours, 1, thirds, next, w->starts[next], 1, halves, w->win);
    MPI_Win_fence(0, w->win);
    MPI_Get_accumulate(ours, count, MPI_DOUBLE, found, 1, thirds, next, w->starts[next], 1, halves, MPI_SUM, w->win);
    /* An access may outlive the handles of its datatypes. */
    MPI_Type_free(&thirds), MPI_Type_free(&halves);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, w->win);
    for (int i = 0; i < count; i++) {
        int at = i / 2 * 4 + i % 2;
        CHECK(found[3 * i] == ours[3 * i] && w->own[at] == 2e6 * previous + 4 * i && w->own[at + 2] == 0);
    }
}

static void *update_concurrently(void *window) {
    Window *w = window;
    MPI_Aint at = w->starts[0];
    int64_t one = 1, ticket, last = -1;
    static const long double wide = 1; /* Padding travels too, so for memcheck it has a value. */
    double complex turn = I;
    struct { double value; int index; } best[2];
    memset(best, 0, sizeof best);
    best[0].value = me, best[1].value = -me, best[0].index = best[1].index = me;
    for (int round = 0; round < ROUNDS; round++) {
        MPI_Fetch_and_op(&one, &ticket, MPI_INT64_T, 0, at, MPI_SUM, w->win);
        MPI_Accumulate(&wide, 1, MPI_LONG_DOUBLE, 0, at + 16, 1, MPI_LONG_DOUBLE, MPI_SUM, w->win);
        MPI_Accumulate(&turn, 1, MPI_C_DOUBLE_COMPLEX, 0, at + 32, 1, MPI_C_DOUBLE_COMPLEX, MPI_PROD, w->win);
        MPI_Accumulate(best, 2, MPI_DOUBLE_INT, 0, at + 48, 2, MPI_DOUBLE_INT, MPI_MAXLOC, w->win);
        MPI_Accumulate(&one, 1, MPI_INT64_T, 0, at + 81, 1, MPI_INT64_T, MPI_SUM, w->win);
        MPI_Win_flush_local(0, w->win);
        CHECK(ticket > last);
        last = ticket;
        for (int seen, guess = 0, more = 1;; guess = seen, more = seen + 1) {
            MPI_Compare_and_swap(&more, &guess, &seen, MPI_INT, 0, at + 8, w->win);
            MPI_Win_flush(0, w->win);
            if (seen == guess) break;
        }
    }
    return NULL;
}

static void atomics_of_every_width(Window *w) {
    int is_threaded = getenv("LEVEL") != NULL, all = ranks * ROUNDS * (1 + is_threaded);
    char *own = (char *)w->own;
    pthread_t thread;
    int64_t unaligned;
    clear(w);
    w->own[4] = 2;
    MPI_Barrier(WORLD);
    MPI_Win_lock_all(0, w->win);
    if (is_threaded) pthread_create(&thread, NULL, update_concurrently, w);
    update_concurrently(w);
    if (is_threaded) pthread_join(thread, NULL);
    MPI_Win_unlock_all(w->win);
    MPI_Barrier(WORLD);
    if (me != 0) return;
    memcpy(&unaligned, own + 81, sizeof unaligned);
    CHECK(*(int64_t *)own == all && *(int *)(own + 8) == all && unaligned == all);
    CHECK(*(long double *)(own + 16) == all && w->own[4] == 2 && w->own[5] == 0);
    CHECK(w->own[6] == ranks - 1 && *(int *)(own + 56) == ranks - 1 && *(int *)(own + 72) == 0);
}

static void locks_exclude_writers_and_readers(Window *w) {
    double pair[2];
    MPI_Request request;
    clear(w);
    for (int round = 0; round < 2 * ROUNDS; round++) {
        int writes = (round + me) % 2;
        MPI_Win_lock(writes ? MPI_LOCK_EXCLUSIVE : MPI_LOCK_SHARED, 0, 0, w->win);
        MPI_Rget(pair, 2, MPI_DOUBLE, 0, w->starts[0], 2, MPI_DOUBLE, w->win, &request);
        MPI_Wait(&request, IGNORE);
        CHECK(pair[0] == pair[1]);
        for (int half = 0; half < 2 * writes; half++) {
            pair[half]++;
            MPI_Rput(pair + half, 1, MPI_DOUBLE, 0, w->starts[0] + 8 * half, 1, MPI_DOUBLE, w->win, &request);
            MPI_Wait(&request, IGNORE);
            MPI_Win_flush(0, w->win);
        }
        MPI_Win_unlock(0, w->win);
    }
    MPI_Barrier(WORLD);
    CHECK(me != 0 || w->own[1] == ranks * ROUNDS);
}

static void posts_and_starts_pass_values_round_a_ring(Window *w) {
    MPI_Group all, origin, target;
    MPI_Win_get_group(w->win, &all);
    MPI_Group_incl(all, 1, &previous, &origin);
    MPI_Group_incl(all, 1, &next, &target);
    for (int round = 0, is_done = 0; round < ROUNDS; round++, is_done = 0) {
        double value = me + 100 * round;
        MPI_Win_post(origin, 0, w->win);
        MPI_Win_start(target, 0, w->win);
        MPI_Put(&value, 1, MPI_DOUBLE, next, w->starts[next], 1, MPI_DOUBLE, w->win);
        MPI_Win_complete(w->win);
        if (round % 2) MPI_Win_wait(w->win);
        else while (!is_done) MPI_Win_test(w->win, &is_done);
        CHECK(w->own[0] == previous + 100 * round);
    }
}

static int access_and_flush(Window *w, MPI_Aint at, int count, MPI_Datatype type, int puts) {
    int size, code;
    MPI_Type_size(type, &size);
    code = puts ? MPI_Put(ours, count * size, MPI_BYTE, next, w->starts[next] + at, count, type, w->win)
                : MPI_Get(found, count * size, MPI_BYTE, next, w->starts[next] + at, count, type, w->win);
    return code ? code : MPI_Win_flush(next, w->win);
}

static void mistakes_are_errors_and_change_nothing(Window *w) {
    MPI_Aint end = ITEMS * sizeof(double), back = -8;
    MPI_Datatype before;
    int one = 1;
    MPI_Type_create_hindexed(1, &one, &back, MPI_DOUBLE, &before);
    before = committed(before);
    MPI_Win_set_errhandler(w->win, MPI_ERRORS_RETURN);
    clear(w);
    FAILS(MPI_ERR_RMA_SYNC, MPI_Put(ours, 1, MPI_INT, next, w->starts[next], 1, MPI_INT, w->win));
    FAILS(MPI_ERR_RMA_SYNC, MPI_Win_unlock(next, w->win));
    FAILS(MPI_ERR_RMA_SYNC, MPI_Win_flush(next, w->win));
    FAILS(MPI_ERR_RMA_SYNC, MPI_Win_complete(w->win));
    FAILS(MPI_ERR_RMA_SYNC, MPI_Win_wait(w->win));
    FAILS(MPI_ERR_LOCKTYPE, MPI_Win_lock(0, next, 0, w->win));
    FAILS(MPI_ERR_ASSERT, MPI_Win_lock_all(MPI_MODE_NOPUT, w->win));
    FAILS(w->flavour == DYNAMIC ? MPI_ERR_RMA_ATTACH : MPI_ERR_RMA_FLAVOR, MPI_Win_attach(w->win, w->own + 1, 8));
    MPI_Win_lock(MPI_LOCK_SHARED, next, 0, w->win);
    for (int puts = 0; puts < 2; puts++) {
        FAILS(MPI_ERR_RMA_RANGE, access_and_flush(w, end - 7, 8, MPI_BYTE, puts));
        FAILS(MPI_ERR_RMA_RANGE, access_and_flush(w, end, 1, MPI_BYTE, puts));
        FAILS(MPI_ERR_RMA_RANGE, access_and_flush(w, (MPI_Aint)1 << 60, 1, MPI_DOUBLE, puts));
        FAILS(MPI_ERR_RMA_RANGE, access_and_flush(w, 0, 1, before, puts));
    }
    FAILS(MPI_SUCCESS, access_and_flush(w, end, 1, before, 0));
    FAILS(MPI_ERR_DISP, MPI_Get(found, 1, MPI_INT, next, -1, 1, MPI_INT, w->win));
    FAILS(MPI_ERR_RANK, MPI_Get(found, 1, MPI_INT, ranks, 0, 1, MPI_INT, w->win));
    FAILS(MPI_ERR_TRUNCATE, MPI_Put(ours, 2, MPI_INT, next, w->starts[next], 1, MPI_INT, w->win));
    FAILS(MPI_ERR_OP, MPI_Accumulate(ours, 1, MPI_DOUBLE, next, w->starts[next], 1, MPI_DOUBLE, MPI_BAND, w->win));
    FAILS(MPI_ERR_TYPE, MPI_Accumulate(ours, 1, MPI_FLOAT, next, w->starts[next], 1, MPI_INT, MPI_SUM, w->win));
    FAILS(MPI_ERR_RMA_SYNC, MPI_Win_lock(MPI_LOCK_SHARED, next, 0, w->win));
    FAILS(MPI_ERR_RMA_SYNC, MPI_Win_free(&w->win));
    MPI_Win_unlock(next, w->win);
    MPI_Barrier(WORLD);
    for (int i = 0; i < ITEMS; i++) CHECK(w->own[i] == 0);
}

static void a_shared_window_is_one_run(Window *w) {
    MPI_Aint size;
    double *first;
    int unit;
    MPI_Win_shared_query(w->win, 0, &size, &unit, &first);
    CHECK(size == ITEMS * sizeof(double) && first + me * ITEMS == w->own);
    MPI_Win_fence(0, w->win);
    first[next * ITEMS] = me;
    MPI_Win_fence(MPI_MODE_NOSUCCEED, w->win);
    CHECK(w->own[0] == previous);
}

static int outlive_a_holder(int kind) {
    Window w = make(ALLOCATE);
    MPI_Comm survivors;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Win_set_errhandler(w.win, MPI_ERRORS_RETURN);
    if (me == ranks - 1) MPI_Win_lock(kind, 0, 0, w.win);
    MPI_Barrier(WORLD);
    if (me == ranks - 1) _Exit(0);
    if (me == 1) FAILS(MPI_ERR_PROC_ABORTED, MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, w.win));
    FAILS(MPI_SUCCESS, MPIX_Comm_shrink(WORLD, &survivors));
    FAILS(MPI_SUCCESS, MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, w.win));
    FAILS(MPI_SUCCESS, MPI_Win_unlock(0, w.win));
    MPI_Barrier(survivors);
    FAILS(MPI_ERR_PROC_ABORTED, MPI_Win_free(&w.win));
    return end();
}

int main(int argc, char **argv) {
    begin();
    if (argc > 1) return outlive_a_holder(strcmp(argv[1], "shared") ? MPI_LOCK_EXCLUSIVE : MPI_LOCK_SHARED);
    for (int flavour = 0, flavours = is_on_one_host() ? FLAVOURS : SHARED; flavour < flavours; flavour++) {
        Window w = make(flavour);
        fences_with_layouts_on_either_side(&w);
        atomics_of_every_width(&w);
        locks_exclude_writers_and_readers(&w);
        posts_and_starts_pass_values_round_a_ring(&w);
        if (flavour == SHARED) a_shared_window_is_one_run(&w);
        mistakes_are_errors_and_change_nothing(&w);
        end_window(&w);
    }
    return end();
}
