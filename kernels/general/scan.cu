// Running totals along LINES of LENGTH. MEMBERS threads share a line and take RUN neighbours each at a time.
// When SPLITS blocks share a line, a first launch leaves each part's total and a second STORES.
//
// Generated: load and store, of one element.

#include "general/combine.cuh"

constexpr int SIDE = THREADS / MEMBERS, SPACING = BY_ROWS ? 1 : SIDE;

// Gives the total of the members before this one, and adds the total of all to `carry`.
FN NUMBER scan_members(NUMBER own, int member, NUMBER &carry) {
  NUMBER before = carry;
  if (MEMBERS == 1) {
    carry = COMBINER::of(carry, own);
    return before;
  }
  NUMBER *shared = (NUMBER *)shared_memory() + threadIdx.x;
  for (int reach = 1;; reach *= 2) {
    *shared = own;
    sync_block();
    if (reach == MEMBERS) break;
    if (member >= reach) own = COMBINER::of(shared[-reach * SPACING], own);
    sync_block();
  }
  if (member > 0) before = COMBINER::of(carry, shared[-SPACING]);
  carry = COMBINER::of(carry, shared[(MEMBERS - 1 - member) * SPACING]);
  sync_block();
  return before;
}

KERNEL(THREADS, 2) {
  start_next_kernel();
  const int member = threadIdx.x / SPACING % MEMBERS, split = blockIdx.x % SPLITS;
  const i64 line = (i64)(blockIdx.x / SPLITS) * SIDE + (BY_ROWS ? threadIdx.x / MEMBERS : threadIdx.x % SIDE);
  const i64 length = line < LINES ? LENGTH : 0;
  NUMBER carry;
  COMBINER::start(carry);
  wait_for_inputs();
#if SPLITS > 1 && STORES
  for (int part = 0; part < split && line < LINES; part++)
    carry = COMBINER::of(carry, TOTALS[line * SPLITS + part]);
#endif
  for (i64 trip = 0; trip < TRIPS; trip++) {
    const i64 first = (((i64)split * TRIPS + trip) * MEMBERS + member) * RUN;
    NUMBER run[RUN];
    start_all<COMBINER>(run);
#pragma unroll
    for (int k = 0; k < RUN; k++)
      if (first + k < length) run[k] = load(p, line, first + k);
#pragma unroll
    for (int k = 1; k < RUN; k++) run[k] = COMBINER::of(run[k - 1], run[k]);
    const NUMBER before = scan_members(run[RUN - 1], member, carry);
#pragma unroll
    for (int k = 0; k < RUN; k++)
      if (first + k < length) store(p, line, first + k, COMBINER::of(before, run[k]));
  }
#if !STORES
  if (member == 0 && line < LINES) TOTALS[line * SPLITS + split] = carry;
#endif
}
