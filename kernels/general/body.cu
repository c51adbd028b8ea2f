// A kernel whose threads each run the generated function body(p, block, thread), which waits for its inputs.

KERNEL(THREADS, BLOCKS) {
  start_next_kernel();
  body(p, blockIdx.x, threadIdx.x);
}
