/* What kernel families and the builder may know about a GPU. Needs no CUDA header. */
#pragma once

#include "base/arena.h"

typedef struct DeviceInfo {
  char name[128];
  int sm; /* compute capability, as 90 */
  int multiprocessors;
  int threads_per_multiprocessor;
  int shared_per_block; /* bytes, with opting in */
  int shared_per_multiprocessor;
  int64_t l2_bytes;
  double bytes_per_second;       /* what memory sustains */
  double fp32_flops, fp16_flops; /* plain arithmetic; dense tensor cores, sustained */
} DeviceInfo;
