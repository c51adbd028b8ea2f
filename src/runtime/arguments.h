/* A launch's parameter struct, filled from sizes and buffer addresses. */
#pragma once

#include "cuda/driver.h"
#include "plan/plan.h"

typedef struct ArgumentSizes {
  int count;
  Dim items[4 * TENSOR_MAP_RANK];
} ArgumentSizes;

/* The open sizes that its bytes follow. */
ArgumentSizes argument_open_sizes(const Argument *argument);

/* Writes the argument at its position. Returns whether that changed any byte. */
bool argument_encode(const Gpu *gpu, const Argument *argument, DimValues *sizes, const CUdeviceptr *buffers,
                     char *parameters);
/* The same, from a value that is encoded already. */
bool argument_set(const Argument *argument, const void *value, char *parameters);

static inline CUdeviceptr address_resolve(Address address, DimValues *sizes, const CUdeviceptr *buffers) {
  return buffers[address.buffer] + (CUdeviceptr)dim_evaluate(sizes, address.offset);
}
