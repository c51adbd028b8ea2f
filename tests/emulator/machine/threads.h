/* The state of the one cluster that is running. Its threads are fibers: each runs until it has to wait. */
#pragma once

#include "machine.h"

#include <string.h>

enum {
  WARP = 32,
  WARPGROUP = 128,
  MAX_THREADS = 1024,
  MAX_CLUSTER = 16,
  NAMED_BARRIERS = 16,
  MAX_BARRIERS = 256,
  /* As on the card, a shared address has the block's rank in its top byte, and the first KiB is reserved. */
  RANK_SHIFT = 24,
  SHARED_START = 1024,
  SHARED_LIMIT = 256 * 1024,
  CHUNK = 16 /* the bytes that swizzles and asynchronous reads treat as one */
};

typedef struct Thread Thread;
typedef struct Block Block;
typedef struct Copy Copy;
typedef struct ThreadCopy ThreadCopy;
typedef struct Product Product;

typedef struct Queue {
  Thread *first, *last;
} Queue;

/* Threads that execute an instruction together. */
typedef struct Team {
  Thread *threads;
  int size, live, arrived;
  const char *instruction;
  Queue waiting;
  bool leaderless;
} Team;

typedef struct Warp {
  Team team;
  bool held; /* at a named barrier */
  Queue waiting;
  int registers;
} Warp;

typedef struct Warpgroup {
  Team team;
  Product *oldest, *newest, *latest; /* in flight; `latest` is the last that any thread issued */
} Warpgroup;

typedef struct NamedBarrier {
  int arrived, expected; /* threads */
  uint32_t warps;        /* those that wait */
  bool inputs_ready;
} NamedBarrier;

/* An mbarrier. */
typedef struct Barrier {
  unsigned address, phase;
  int arrivals, missing_arrivals, missing_bytes;
  bool inputs_ready;
  Queue waiting;
} Barrier;

/* Who last stored to a chunk of shared memory, and how many async fences it had passed. */
typedef struct Writer {
  uint16_t thread; /* its number plus one; 0 if none */
  uint16_t fences;
} Writer;

struct Thread {
  void *stack_pointer;
  char *stack;
  Thread *next;
  Block *block;
  Warp *warp;
  Index3 index;
  int number;
  bool exited;
  bool inputs_ready; /* it has called wait_for_inputs, or has synchronised with a thread that had */
  bool wrote_early;
  uint16_t fences;
  const char *waits_for;
  unsigned waits_at;

  unsigned value, lane, result, *registers; /* operands of an instruction of the whole warp */
  const unsigned *factors[2];
  unsigned cluster_arrivals, cluster_waits;
  unsigned copy_groups, store_groups, mma_groups, products;
  bool mma_fenced;
  Copy *stores;
  ThreadCopy *oldest_copy, *newest_copy;
};

struct Block {
  Index3 index;
  unsigned rank;
  int live_threads, live_warps, spare_registers, barrier_count;
  bool waited;
  Queue wanting_registers;
  NamedBarrier named[NAMED_BARRIERS];
  Warp warps[MAX_THREADS / WARP];
  Warpgroup warpgroups[MAX_THREADS / WARPGROUP];
  /* What follows is not cleared as a whole between blocks. */
  Barrier barriers[MAX_BARRIERS];
  Thread threads[MAX_THREADS];
  Writer writers[SHARED_LIMIT / CHUNK];
};

typedef struct Cluster {
  const Grid *grid;
  Block *blocks;
  unsigned size;
  int live_threads;
  unsigned phase; /* of the cluster's own barrier */
  int arrived;
  bool inputs_ready;
  Queue waiting;
  Copy *oldest_load, *newest_load;
  uint64_t accesses, copied_bytes, multiplications;
} Cluster;

extern Cluster cluster;
extern Thread *current;
extern char *shared_window;

/* ---- scheduler.c ---- */

/* Ends the grid, naming the kernel and the current thread. */
_Noreturn void fault(const char *format, ...) PRINTF_LIKE(1);
/* For what is a fault only if the poison reaches a result. Printed once for each grid. */
void warn(const char *format, ...) PRINTF_LIKE(1);

void wait_in(Queue *queue, const char *what, unsigned where);
void wake(Queue *queue);

/* Waits for all of the team that have not exited. True in one of them, which runs before the others do. */
bool gather(Team *team, const char *instruction);

/* Memory that is freed when the cluster ends, if not before. */
void *cluster_allocate(size_t bytes);
void cluster_free(void *memory);

/* Whether a kernel may touch this address outside global and shared memory. */
bool is_private(const void *at);

/* ---- access.c ---- */

void check_global_read(const Thread *thread, const void *at, size_t bytes);
void check_matrix_read(const Thread *thread, const void *at, const void *in_first_row, size_t bytes);
void record_global_write(Thread *thread, const void *at, size_t bytes);
/* Checks the range, and that its block is still running. */
char *cluster_memory(unsigned address, size_t bytes, unsigned alignment);
/* The same, for an address that must be in the current block. */
char *block_memory(unsigned address, size_t bytes, unsigned alignment);
void record_shared_write(const Thread *thread, unsigned address, size_t bytes);
/* The thread whose store to this chunk no async fence has followed, or NULL. */
const Thread *unfenced_writer(unsigned address);

static inline unsigned shared_offset(unsigned address) { return address & ((1u << RANK_SHIFT) - 1); }
static inline Block *block_of(unsigned address) { return &cluster.blocks[address >> RANK_SHIFT]; }
static inline unsigned in_block(unsigned address, unsigned rank) {
  return shared_offset(address) | rank << RANK_SHIFT;
}
/* `span` is 32, 64 or 128 bytes, or 0 for none. */
static inline unsigned swizzled(unsigned address, unsigned span) {
  return span ? address ^ (address >> 3 & (span - CHUNK)) : address;
}

/* ---- barriers.c ---- */

Barrier *barrier_at(unsigned address);
void barrier_count_bytes(Barrier *barrier, int bytes, bool inputs_ready);
/* Barriers stop counting on the current thread. */
void barriers_thread_exited(void);

/* ---- copies.c ---- */

/* Lands the oldest load that a thread waits for. False if there is none. */
bool land_awaited_load(void);
void check_no_copy_outlives(const Block *block);
