// The part of combine.cuh that joins the totals of the CLUSTER blocks that share a reduction's items. For
// each pass, a block has a mailbox in shared memory: a barrier, then a letter from each block for each item.
#pragma once
#include "product/shared.cuh"
#include "ptx/hopper.cuh"

FN void open_mailbox(int mailbox) {
  if (threadIdx.x == 0) barrier_init(shared_at(mailbox), 1), barrier_init_fence();
}

template <class T, int COUNT> union Letter {
  T totals[COUNT];
  float4 quarters[(sizeof(T) * COUNT + 15) / 16];
};

// Follows combine_threads, in a block of ITEMS neighbours. Every block takes the letters in the same order.
template <class Combiner, int ITEMS, class T, int COUNT>
FN void combine_cluster(T (&totals)[COUNT], int mailbox) {
  typedef Letter<T, COUNT> Own;
  const u32 barrier = shared_at(mailbox), letters = barrier + 16 + threadIdx.x % ITEMS * sizeof(Own);
  if (threadIdx.x == 0) barrier_expect(barrier, CLUSTER * ITEMS * sizeof(Own));
  if (const u32 to = threadIdx.x / ITEMS; to < CLUSTER) {
    Own letter = {};
#pragma unroll
    for (int k = 0; k < COUNT; k++) letter.totals[k] = totals[k];
    const u32 at = cluster_address(letters + blockIdx.x % CLUSTER * ITEMS * sizeof(Own), to);
#pragma unroll
    for (u32 i = 0; i < sizeof(Own) / 16; i++) {
      const float4 four = letter.quarters[i];
      cluster_store(at + 16 * i, cluster_address(barrier, to), four.x, four.y, four.z, four.w);
    }
  }
  barrier_wait(barrier, 0);
#pragma unroll
  for (int from = 0; from < CLUSTER; from++) {
    const Own &letter = in_shared<Own>(letters + from * ITEMS * sizeof(Own));
#pragma unroll
    for (int k = 0; k < COUNT; k++)
      totals[k] = from ? Combiner::of(totals[k], letter.totals[k]) : letter.totals[k];
  }
}
