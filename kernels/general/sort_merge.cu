// Merges pairs of sorted runs, which start RUN apart and hold at most KEPT entries. A thread takes one entry,
// and finds its rank by a search in the other run.
//
// Generated: store.

KERNEL(THREADS, 2) {
  start_next_kernel();
  const i64 thread = (i64)blockIdx.x * THREADS + threadIdx.x;
  const i64 own_rank = thread % KEPT, run = thread / KEPT % RUNS, line = thread / KEPT / RUNS;
  const i64 own = run * RUN + own_rank, other = (run ^ 1) * RUN;
  wait_for_inputs();
  if (line >= LINES || own >= LENGTH || own_rank >= COUNT) return;

  const auto entry_at = [&](i64 at) {
    return Entry{KEYS[line * LENGTH + at], POSITIONS[line * LENGTH + at]};
  };
  const Entry entry = entry_at(own);
  i64 before = 0;
  for (i64 end = op_min<i64>(KEPT, LENGTH - other); before < end;) {
    const i64 middle = (before + end) / 2;
    if (precedes(entry_at(other + middle), entry))
      before = middle + 1;
    else
      end = middle;
  }
  if (own_rank + before < COUNT)
    store(p, line, run / 2 * 2 * RUN + own_rank + before, entry.key, entry.position);
}
