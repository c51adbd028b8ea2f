#include "cpu/parallel.h"

#include <omp.h>

enum { WORTH_THREADS = 1 << 15 };

void parallel_for(int64_t count, int64_t cost, Task task, const void *job) {
  if (count <= 0) return;
  if (count == 1 || (double)count * (double)cost < WORTH_THREADS || omp_get_max_threads() == 1) {
    task(job, 0, count);
    return;
  }
#pragma omp parallel
  {
    int64_t thread = omp_get_thread_num(), threads = omp_get_num_threads();
    int64_t begin = count * thread / threads, end = count * (thread + 1) / threads;
    if (begin < end) task(job, begin, end);
  }
}
