/* Device-resident tensors and statistics, for bench and trtexec. */
#include "measure.h"

#include <stdlib.h>
#include <string.h>

static void release_buffer(void *handle) {
  const DeviceBuffer *buffer = handle;
  kiln_device_free(buffer->engine, buffer->memory);
}

DeviceBuffer *context_bind_device(const kiln_engine *engine, kiln_context *context, Tensors inputs) {
  Signature signature = engine_signature(engine);
  int count = signature.input_count + signature.output_count;
  DeviceBuffer *buffers = NEW(DeviceBuffer, count);
  for (int i = 0; i < count; i++) {
    const char *name = signature.inputs[i].name;
    DeviceBuffer *buffer = &buffers[i];
    buffer->engine = engine;
    check(kiln_context_max_bytes(context, name, &buffer->bytes));
    check(kiln_device_alloc(engine, buffer->bytes, &buffer->memory));
    defer(release_buffer, buffer);
    const kiln_tensor *input = tensors_find(inputs, name);
    if (input) check(kiln_device_copy(engine, buffer->memory, input->data, tensor_bytes(input)));
    check(kiln_context_bind(context, name, buffer->memory, buffer->bytes));
  }
  return buffers;
}

json_t *context_profile(kiln_context *context) {
  char *json;
  check(kiln_context_profile(context, &json));
  return json_from_library(json);
}

static int ascending(const void *left, const void *right) {
  double a = *(const double *)left, b = *(const double *)right;
  return (a > b) - (a < b);
}

Samples samples_of(const double *values, int count) {
  double *sorted = memcpy(NEW(double, count), values, sizeof(double) * (size_t)count);
  qsort(sorted, (size_t)count, sizeof(double), ascending);
  return (Samples){sorted, count};
}

double samples_percentile(Samples samples, double percent) {
  double position = percent / 100 * (samples.count - 1);
  int below = (int)position, above = below + (below + 1 < samples.count);
  return samples.sorted[below] + (position - below) * (samples.sorted[above] - samples.sorted[below]);
}

double samples_mean(Samples samples) {
  double sum = 0;
  for (int i = 0; i < samples.count; i++) sum += samples.sorted[i];
  return sum / samples.count;
}
