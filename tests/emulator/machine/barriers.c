/* Named barriers, the cluster's barrier, and mbarriers. Each passes on the knowledge that inputs are ready.
 */
#include "threads.h"

/* ---- Named barriers count whole warps ---- */

static void open_if_full(NamedBarrier *barrier) {
  Block *block = current->block;
  if (!barrier->arrived ||
      barrier->arrived < (barrier->expected ? barrier->expected : block->live_warps * WARP))
    return;
  for (uint32_t rest = barrier->warps; rest; rest &= rest - 1) {
    Warp *warp = &block->warps[__builtin_ctz(rest)];
    for (int lane = 0; barrier->inputs_ready && lane < warp->team.size; lane++)
      warp->team.threads[lane].inputs_ready = true;
    warp->held = false;
    wake(&warp->waiting);
  }
  *barrier = (NamedBarrier){0};
}

void emulator_named_barrier(int id, int threads, int wait) {
  Warp *warp = current->warp;
  if (gather(&warp->team, "a named barrier or sync_block")) {
    if (id < 0 || id >= NAMED_BARRIERS || threads < 0 || threads % WARP)
      fault("there is no named barrier %d for %d threads", id, threads);
    NamedBarrier *barrier = &current->block->named[id];
    if (barrier->arrived && barrier->expected != threads)
      fault("counts %d threads at named barrier %d, where others count %d", threads, id, barrier->expected);
    barrier->expected = threads;
    barrier->arrived += WARP;
    barrier->inputs_ready |= current->inputs_ready;
    barrier->warps |= (uint32_t)wait << current->number / WARP;
    warp->held = wait;
    open_if_full(barrier);
  }
  if (warp->held) wait_in(&warp->waiting, "named barrier", id);
}

/* ---- The cluster's barrier counts the threads that have not exited ---- */

static void open_cluster_if_full(void) {
  if (!cluster.arrived || cluster.arrived < cluster.live_threads) return;
  cluster.arrived = 0;
  cluster.phase++;
  wake(&cluster.waiting);
}

void emulator_cluster_arrive(void) {
  if (current->cluster_arrivals++ != current->cluster_waits)
    fault("calls cluster_arrive twice without a wait");
  cluster.inputs_ready |= current->inputs_ready;
  cluster.arrived++;
  open_cluster_if_full();
}

void emulator_cluster_wait(void) {
  if (++current->cluster_waits != current->cluster_arrivals)
    fault("calls cluster_wait without cluster_arrive");
  if (cluster.phase < current->cluster_waits) wait_in(&cluster.waiting, "cluster_wait", 0);
  current->inputs_ready |= cluster.inputs_ready;
}

unsigned emulator_cluster_address(unsigned address, unsigned rank) {
  if (rank >= cluster.size) fault("a cluster of %u blocks has no rank %u", cluster.size, rank);
  return in_block(address, rank);
}

void barriers_thread_exited(void) {
  if (!current->warp->team.live) open_if_full(&current->block->named[0]);
  if (current->cluster_arrivals > cluster.phase) cluster.arrived--;
  open_cluster_if_full();
}

/* ---- An mbarrier's eight bytes hold a mark and its place in the block's table ---- */

enum { BARRIER_MARK = 0x7fff7fba, MAX_COUNT = (1 << 20) - 1 };

static Barrier *find_barrier(unsigned address) {
  Block *block = block_of(address);
  uint32_t words[2];
  memcpy(words, cluster_memory(address, sizeof words, sizeof words), sizeof words);
  const bool valid = words[0] == BARRIER_MARK && words[1] < (uint32_t)block->barrier_count;
  return valid ? &block->barriers[words[1]] : NULL;
}

Barrier *barrier_at(unsigned address) {
  Barrier *barrier = find_barrier(address);
  if (!barrier)
    fault("the mbarrier at shared byte %u of rank %u is not initialised yet, or was overwritten",
          shared_offset(address) - SHARED_START, address >> RANK_SHIFT);
  return barrier;
}

void emulator_barrier_init(unsigned address, unsigned arrivals) {
  Block *block = current->block;
  char *memory = block_memory(address, 8, 8);
  if (arrivals < 1 || arrivals > MAX_COUNT) fault("an mbarrier cannot count %u arrivals", arrivals);
  Barrier *barrier = find_barrier(address);
  if (barrier && barrier->waiting.first) fault("initialises an mbarrier that threads wait at");
  if (!barrier && block->barrier_count == MAX_BARRIERS)
    fault("the emulator holds %d mbarriers", MAX_BARRIERS);
  if (!barrier) barrier = &block->barriers[block->barrier_count++];
  *barrier = (Barrier){.address = address, .arrivals = (int)arrivals, .missing_arrivals = (int)arrivals};
  memcpy(memory, (uint32_t[]){BARRIER_MARK, barrier - block->barriers}, 8);
}

void barrier_count_bytes(Barrier *barrier, int bytes, bool inputs_ready) {
  barrier->missing_bytes -= bytes;
  barrier->inputs_ready |= inputs_ready;
  if (barrier->missing_arrivals || barrier->missing_bytes) return;
  barrier->phase++;
  barrier->missing_arrivals = barrier->arrivals;
  wake(&barrier->waiting);
}

void emulator_barrier_arrive(unsigned address, unsigned bytes, int remote) {
  if (!remote) block_memory(address, 8, 8);
  Barrier *barrier = barrier_at(address);
  if (bytes > MAX_COUNT) fault("an mbarrier cannot expect %u bytes", bytes);
  if (!barrier->missing_arrivals--)
    fault("one arrival too many in phase %u of the mbarrier at shared byte %u, which still lacks %d bytes",
          barrier->phase, shared_offset(address) - SHARED_START, barrier->missing_bytes);
  barrier_count_bytes(barrier, -(int)bytes, current->inputs_ready);
}

void emulator_barrier_wait(unsigned address, unsigned parity) {
  block_memory(address, 8, 8);
  Barrier *barrier = barrier_at(address);
  if (parity > 1) fault("an mbarrier's parity is 0 or 1, not %u", parity);
  while (barrier->phase % 2 == parity) wait_in(&barrier->waiting, "mbarrier", address);
  current->inputs_ready |= barrier->inputs_ready;
}
