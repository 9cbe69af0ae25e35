/* Times a cache line between two ranks, for mpi.c and mpi.py. It mirrors measure/bare_shm.rs. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { CELLS = 1024 };

static struct { _Alignas(64) _Atomic uint32_t stamp; } (*board)[CELLS];

static inline uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static inline void relax(void) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
}

/* Returns the descriptor of a new board, or -1. */
int make_board(void) {
    int file = memfd_create("board", 0);
    return ftruncate(file, 2 * sizeof *board) == 0 ? file : -1;
}

/* Returns whether the board that `process` made could be mapped. */
int map_board(int process, int file) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", process, file);
    board = mmap(NULL, 2 * sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED, open(path, O_RDWR), 0);
    return board != MAP_FAILED;
}

static int by_value(const void *a, const void *b) {
    return (*(const uint64_t *)a > *(const uint64_t *)b) - (*(const uint64_t *)a < *(const uint64_t *)b);
}

double line_ns(int rank) {
    static uint32_t count;
    uint64_t batches[5];
    if (board == NULL) return 0;
    for (int batch = 0; batch < 5; batch++) {
        uint64_t start = now();
        for (int trip = 0; trip < 200; trip++) {
            size_t cell = count++ % CELLS;
            if (rank == 0) atomic_store_explicit(&board[0][cell].stamp, count, memory_order_release);
            while (atomic_load_explicit(&board[1 - rank][cell].stamp, memory_order_acquire) != count) relax();
            if (rank == 1) atomic_store_explicit(&board[1][cell].stamp, count, memory_order_release);
        }
        batches[batch] = now() - start;
    }
    qsort(batches, 5, sizeof *batches, by_value);
    return batches[2] / 400.0;
}
