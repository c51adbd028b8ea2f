// Sorts each CHUNK of LINES of LENGTH by a bitonic network, two entries to a thread, and stores its first
// COUNT.
//
// Generated: load_key and store.

struct Place {
  i64 line, position;
};

FN Place place_of(const Params &p, u32 slot) {
  const i64 chunk = (i64)blockIdx.x * (2 * THREADS / CHUNK) + slot / CHUNK;
  return {chunk / CHUNKS, chunk % CHUNKS * CHUNK + slot % CHUNK};
}

KERNEL(THREADS, 1) {
  start_next_kernel();
  Entry *entries = (Entry *)shared_memory();
  wait_for_inputs();
  for (u32 slot = threadIdx.x; slot < 2 * THREADS; slot += THREADS) {
    const Place at = place_of(p, slot);
    entries[slot] = {highest<KEY>(), highest<int>()};
    if (at.line < LINES && at.position < LENGTH)
      entries[slot] = {load_key(p, at.line, at.position), (int)at.position};
  }
  sync_block();

  // The first step of each merge compares mirror images, so that every run ascends.
  for (u32 size = 2; size <= CHUNK; size *= 2)
    for (u32 gap = size / 2; gap > 0; gap /= 2) {
      const u32 low = 2 * threadIdx.x - (threadIdx.x & (gap - 1));
      const u32 high = gap == size / 2 ? low ^ (size - 1) : low + gap;
      const Entry first = entries[low], second = entries[high];
      if (precedes(second, first)) entries[low] = second, entries[high] = first;
      sync_block();
    }

  for (u32 slot = threadIdx.x; slot < 2 * THREADS; slot += THREADS) {
    const Place at = place_of(p, slot);
    if (at.line < LINES && at.position < LENGTH && (i64)(slot % CHUNK) < COUNT)
      store(p, at.line, at.position, entries[slot].key, entries[slot].position);
  }
}
