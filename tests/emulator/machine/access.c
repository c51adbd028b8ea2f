/* Checks every load and store of a kernel. */
#include "threads.h"

static inline unsigned states_in(const void *at, size_t bytes, bool *allocated) {
  const uint8_t *states = byte_states(at);
  const uint64_t ones = 0x0101010101010101;
  uint64_t seen = 0, zeros = 0;
  for (size_t i = 0; i < bytes; i += 8) {
    uint64_t word = states[i] * ones;
    memcpy(&word, states + i, bytes - i < 8 ? bytes - i : 8);
    seen |= word;
    zeros |= (word - ones) & ones << 7;
  }
  *allocated = !zeros;
  seen |= seen >> 32;
  seen |= seen >> 16;
  return (uint8_t)(seen | seen >> 8);
}

static inline unsigned check_allocated(const char *verb, const void *at, size_t bytes) {
  bool allocated = false;
  const unsigned states = is_global(at) ? states_in(at, bytes, &allocated) : 0;
  if (!allocated) fault("%s %zu bytes out of bounds, at %s", verb, bytes, describe_address(at));
  return states;
}

/* A read that is written in part passes, since vectors may take in padding; the rest of it is poison. */
static inline void check_read(const Thread *thread, const void *at, size_t bytes) {
  const unsigned states = check_allocated("reads", at, bytes);
  if (states == UNWRITTEN) fault("reads %zu unwritten bytes, at %s", bytes, describe_address(at));
  if (states & COMPUTED && !thread->inputs_ready && cluster.grid->overlaps)
    fault("reads what a kernel wrote before wait_for_inputs(), at %s", describe_address(at));
}

static inline void record_write(Thread *thread, const void *at, size_t bytes) {
  if (!(check_allocated("writes", at, bytes) & PINNED)) memset(byte_states(at), COMPUTED, bytes);
  if (thread->inputs_ready) return;
  if (cluster.grid->overlaps)
    fault("writes global memory before wait_for_inputs(), at %s", describe_address(at));
  thread->wrote_early = true;
}

void check_global_read(const Thread *thread, const void *at, size_t bytes) { check_read(thread, at, bytes); }
/* A steady launch's tiles take in rows past the matrix's end, which are poison. */
void check_matrix_read(const Thread *thread, const void *at, const void *in_first_row, size_t bytes) {
  check_read(thread, check_allocated("reads", at, bytes) == UNWRITTEN ? in_first_row : at, bytes);
}
void record_global_write(Thread *thread, const void *at, size_t bytes) { record_write(thread, at, bytes); }

void emulator_wait_for_inputs(void) {
  if (current->wrote_early) fault("wrote global memory before wait_for_inputs()");
  current->inputs_ready = true;
}

/* The compiler may move such a load ahead of the wait, and the cache may serve it with older data. */
void emulator_non_coherent_load(const void *at) {
  if (check_allocated("reads", at, 1) & COMPUTED && cluster.grid->overlaps)
    fault("reads what a kernel wrote by a non-coherent load, at %s", describe_address(at));
}

/* ---- Shared memory ---- */

static inline void check_shared_range(unsigned address, size_t bytes, unsigned alignment) {
  const int offset = (int)shared_offset(address) - SHARED_START;
  if (offset < 0 || offset + bytes > cluster.grid->shared_bytes)
    fault("uses %zu bytes at shared byte %d, out of bounds: the block has %u", bytes, offset,
          cluster.grid->shared_bytes);
  if (address & (alignment - 1))
    fault("shared byte %d is misaligned: it must be a multiple of %u", offset, alignment);
}

static inline void check_own(unsigned address, size_t bytes, unsigned alignment) {
  if (address >> RANK_SHIFT != current->block->rank)
    fault("shared address %#x is not in this block", address);
  check_shared_range(address, bytes, alignment);
}

char *cluster_memory(unsigned address, size_t bytes, unsigned alignment) {
  if (address >> RANK_SHIFT >= cluster.size) fault("shared address %#x is not in this cluster", address);
  if (!block_of(address)->live_threads)
    fault("uses the shared memory of the block of rank %u, which has exited", address >> RANK_SHIFT);
  check_shared_range(address, bytes, alignment);
  return shared_window + address;
}

char *block_memory(unsigned address, size_t bytes, unsigned alignment) {
  check_own(address, bytes, alignment);
  return shared_window + address;
}

void record_shared_write(const Thread *thread, unsigned address, size_t bytes) {
  const Writer writer = thread ? (Writer){thread->number + 1, thread->fences} : (Writer){0};
  const unsigned offset = shared_offset(address);
  for (size_t i = offset / CHUNK; i * CHUNK < offset + bytes; i++) block_of(address)->writers[i] = writer;
}

const Thread *unfenced_writer(unsigned address) {
  const Block *block = block_of(address);
  const Writer writer = block->writers[shared_offset(address) / CHUNK];
  const Thread *thread = writer.thread ? &block->threads[writer.thread - 1] : NULL;
  return thread && thread->fences == writer.fences ? thread : NULL;
}

void emulator_async_fence(void) { current->fences++; }

char *emulator_shared_memory(void) { return shared_window + in_block(SHARED_START, current->block->rank); }

static inline bool is_shared(const void *at) {
  return (uintptr_t)at - (uintptr_t)shared_window < (uintptr_t)MAX_CLUSTER << RANK_SHIFT;
}

unsigned emulator_shared_address(const void *pointer) {
  if (!is_shared(pointer)) fault("takes the shared address of %p, which is not in shared memory", pointer);
  return (const char *)pointer - shared_window;
}

/* ---- What the compiler's instrumentation calls ---- */

static inline __attribute__((always_inline)) void check_access(const void *at, size_t bytes,
                                                               unsigned alignment, bool writes) {
  if (is_global(at)) {
    cluster.accesses += 4;
    if ((uintptr_t)at % alignment)
      fault("misaligned access of %zu bytes, at %s", bytes, describe_address(at));
    if (writes)
      record_write(current, at, bytes);
    else
      check_read(current, at, bytes);
  } else if (is_shared(at)) {
    const unsigned address = (const char *)at - shared_window;
    cluster.accesses++;
    check_own(address, bytes, alignment);
    if (writes) record_shared_write(current, address, bytes);
  } else if (!is_private(at)) {
    fault("%s %zu bytes at %p, which is not device memory", writes ? "writes" : "reads", bytes, at);
  }
}

#define HOOK(signature, body)                                                                                \
  void signature;                                                                                            \
  void signature { body; }
#define SIZED_HOOKS(BYTES)                                                                                   \
  HOOK(__tsan_read##BYTES(const void *at), check_access(at, BYTES, BYTES, false))                            \
  HOOK(__tsan_write##BYTES(const void *at), check_access(at, BYTES, BYTES, true))

SIZED_HOOKS(1)
SIZED_HOOKS(2)
SIZED_HOOKS(4)
SIZED_HOOKS(8)
SIZED_HOOKS(16)
HOOK(__tsan_read_range(const void *at, size_t bytes), check_access(at, bytes, 1, false))
HOOK(__tsan_write_range(const void *at, size_t bytes), check_access(at, bytes, 1, true))
HOOK(__tsan_init(void), )
HOOK(__ubsan_handle_divrem_overflow(void), fault("divides an integer by zero"))
