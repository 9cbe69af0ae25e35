/* Heat in a square plate whose top edge is hot, by Jacobi's method on a grid of ranks.
 * userlib/examples/halo.rs is the same program in Rust.
 *
 *   mpicc -O3 halo.c -o halo && mpiexec -n 4 ./halo EDGE STEPS
 */
#include <limits.h>
#include <math.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

/* One side of a block, and the rank beyond it. Cells are places in the block's array. */
struct side {
    int neighbour;
    long first_own, first_halo, stride, len;
    double *outgoing, *incoming;
};

static void fail(const char *why) {
    fprintf(stderr, "%s\n", why);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

/* The number from 1 to `most` that `word` is, or else 0. */
static long number(const char *word, long most) {
    char *end;
    long value = strtol(word, &end, 10);
    return *end || value < 1 || value > most ? 0 : value;
}

static double *zeros(long len) {
    double *values = calloc(len, sizeof *values);
    if (!values) fail("out of memory");
    return values;
}

/* Sends the block's outermost cells to the neighbours, and fills its halo with theirs. */
static void exchange(MPI_Comm grid, struct side *sides, int count, double *cells) {
    MPI_Request requests[8], *request = requests;
    MPI_Status statuses[8];
    for (struct side *side = sides; side < sides + count; side++) {
        for (long i = 0; i < side->len; i++) side->outgoing[i] = cells[side->first_own + i * side->stride];
        MPI_Irecv(side->incoming, side->len, MPI_DOUBLE, side->neighbour, 0, grid, request++);
        MPI_Isend(side->outgoing, side->len, MPI_DOUBLE, side->neighbour, 0, grid, request++);
    }
    if (count > 0) MPI_Waitall(2 * count, requests, statuses);
    for (struct side *side = sides; side < sides + count; side++)
        for (long i = 0; i < side->len; i++) cells[side->first_halo + i * side->stride] = side->incoming[i];
}

/* Makes each cell the mean of the four around it, and returns the greatest change. */
static double sweep(const double *restrict cells, double *restrict next, long height, long pitch) {
    double greatest = 0;
    for (long y = 1; y <= height; y++)
        for (long at = y * pitch + 1; at < (y + 1) * pitch - 1; at++) {
            next[at] = 0.25 * ((cells[at - pitch] + cells[at + pitch]) + (cells[at - 1] + cells[at + 1]));
            double change = fabs(next[at] - cells[at]);
            greatest = change > greatest ? change : greatest;
        }
    return greatest;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    long edge = argc == 3 ? number(argv[1], 1000000) : 0, steps = edge ? number(argv[2], LONG_MAX) : 0;
    if (!steps) fail("usage: halo EDGE STEPS");

    int rank, size, shape[2] = {0, 0}, place[2], up, down, left, right;
    MPI_Comm grid;
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Dims_create(size, 2, shape);
    if (edge < shape[0]) fail("the edge is too short for so many ranks");
    MPI_Cart_create(MPI_COMM_WORLD, 2, shape, (int[]){0, 0}, 0, &grid);
    MPI_Comm_rank(grid, &rank);
    MPI_Cart_coords(grid, rank, 2, place);
    MPI_Cart_shift(grid, 0, 1, &up, &down);
    MPI_Cart_shift(grid, 1, 1, &left, &right);

    long height = (edge + place[0]) / shape[0], width = (edge + place[1]) / shape[1], pitch = width + 2;
    double *cells = zeros((height + 2) * pitch), *next = zeros((height + 2) * pitch);
    if (place[0] == 0)
        for (long x = 0; x < pitch; x++) cells[x] = next[x] = 1;
    long top = pitch + 1, bottom = height * pitch + 1, last = pitch + width;
    struct side sides[] = {
        {up, top, top - pitch, 1, width, NULL, NULL},
        {down, bottom, bottom + pitch, 1, width, NULL, NULL},
        {left, top, top - 1, pitch, height, NULL, NULL},
        {right, last, last + 1, pitch, height, NULL, NULL},
    };
    int count = 0;
    for (int i = 0; i < 4; i++) {
        if (sides[i].neighbour == MPI_PROC_NULL) continue;
        sides[i].outgoing = zeros(sides[i].len);
        sides[i].incoming = zeros(sides[i].len);
        sides[count++] = sides[i];
    }

    double residual = 0;
    for (long step = 0; step < steps; step++) {
        exchange(grid, sides, count, cells);
        double change = sweep(cells, next, height, pitch), *old = cells;
        /* Unlike a sum, a maximum is the same however the plate is divided. */
        MPI_Allreduce(&change, &residual, 1, MPI_DOUBLE, MPI_MAX, grid);
        cells = next, next = old;
    }
    if (rank == 0) printf("%ld steps, residual %.15f\n", steps, residual);

    for (int i = 0; i < count; i++) free(sides[i].outgoing), free(sides[i].incoming);
    free(cells), free(next);
    MPI_Comm_free(&grid);
    return MPI_Finalize();
}
