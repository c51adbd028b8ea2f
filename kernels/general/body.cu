// A kernel whose threads each run the generated function body(p, block, thread), which waits for its inputs.

#ifdef CLUSTER
CLUSTER_KERNEL(THREADS, BLOCKS, CLUSTER) {
#else
KERNEL(THREADS, BLOCKS) {
#endif
  start_next_kernel();
#ifdef BLOCKS_NEEDED
  if (blockIdx.x >= BLOCKS_NEEDED) return wait_for_inputs();
#endif
  body(p, blockIdx.x, threadIdx.x);
}
