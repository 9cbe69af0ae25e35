/* A request-reply service. Rank 0 keeps accounts, and every other rank pays into its own and
 * checks each balance. userlib/examples/service.rs is the same program in Rust.
 *
 *   mpicc -O3 service.c -o service && mpiexec -n 4 ./service REQUESTS
 */
#include <inttypes.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { SERVER = 0 };
enum tag { REQUEST, REPLY };
/* The words of a request. The reply is the account's new balance. */
enum deposit { ACCOUNT, AMOUNT, WORDS };

static void fail(const char *why) {
    fprintf(stderr, "%s\n", why);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void serve(uint32_t clients, uint32_t requests_each) {
    uint64_t requests = (uint64_t)clients * requests_each, total = 0;
    uint64_t *balances = calloc(clients, sizeof *balances);
    if (clients && !balances) fail("out of memory");
    for (uint64_t served = 0; served < requests; served++) {
        uint32_t deposit[WORDS];
        MPI_Status status;
        MPI_Recv(deposit, WORDS, MPI_UINT32_T, MPI_ANY_SOURCE, REQUEST, MPI_COMM_WORLD, &status);
        if (deposit[ACCOUNT] >= clients) fail("no such account");
        uint64_t *balance = &balances[deposit[ACCOUNT]];
        *balance += deposit[AMOUNT];
        MPI_Send(balance, 1, MPI_UINT64_T, status.MPI_SOURCE, REPLY, MPI_COMM_WORLD);
    }
    for (uint32_t account = 0; account < clients; account++) total += balances[account];
    printf("%" PRIu64 " requests from %" PRIu32 " clients, total %" PRIu64 "\n", requests, clients, total);
    free(balances);
}

static void pay_in(uint32_t account, uint32_t requests) {
    uint64_t expected = 0, balance;
    for (uint32_t request = 0; request < requests; request++) {
        uint32_t deposit[WORDS] = {[ACCOUNT] = account, [AMOUNT] = request % 1000 + account};
        expected += deposit[AMOUNT];
        MPI_Send(deposit, WORDS, MPI_UINT32_T, SERVER, REQUEST, MPI_COMM_WORLD);
        MPI_Recv(&balance, 1, MPI_UINT64_T, SERVER, REPLY, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (balance != expected) fail("a balance is wrong");
    }
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    char *end;
    long requests = argc == 2 ? strtol(argv[1], &end, 10) : 0;
    if (requests < 1 || requests > UINT32_MAX || *end) fail("usage: service REQUESTS");
    int rank, size;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (rank == SERVER)
        serve(size - 1, requests);
    else
        pay_in(rank - 1, requests);
    return MPI_Finalize();
}
