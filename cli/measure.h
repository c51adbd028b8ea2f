/* What timing an engine needs: tensors that stay on the device, and statistics. */
#pragma once

#include "tensor.h"

typedef struct DeviceBuffer {
  const kiln_engine *engine;
  void *memory;
  size_t bytes;
} DeviceBuffer;

/* Copies the engine's inputs to the device and binds them, with room for the outputs. Returns the deferred
 * buffers in the order of the engine's tensors. */
DeviceBuffer *context_bind_device(const kiln_engine *engine, kiln_context *context, Tensors inputs);

json_t *context_profile(kiln_context *context); /* deferred */

typedef struct Samples {
  double *sorted;
  int count;
} Samples;

Samples samples_of(const double *values, int count);
double samples_percentile(Samples samples, double percent); /* interpolates between neighbours */
double samples_mean(Samples samples);
