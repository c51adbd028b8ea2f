// A kernel whose threads each run the generated function body(p, block, thread).

KERNEL(THREADS, (THREADS < 512 ? 512 / THREADS : 1)) {
  start_next_kernel();
  wait_for_inputs();
  body(p, blockIdx.x, threadIdx.x);
}
