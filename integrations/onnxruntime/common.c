/* Statuses, logs and arenas. */
#include "common.h"

#include <stdarg.h>
#include <stdio.h>

const OrtApi *ort;
const OrtEpApi *ort_ep;
const char *ort_version;

enum { MESSAGE_BYTES = 4096 };

OrtStatus *failure(OrtErrorCode code, const char *format, ...) {
  char message[MESSAGE_BYTES] = "TensorKiln: ";
  const size_t prefix = strlen(message);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message + prefix, sizeof message - prefix, format, arguments);
  va_end(arguments);
  return ort->CreateStatus(code, message);
}

/* Never ORT_EP_FAIL, which ONNX Runtime's Python package answers by moving the session to its CPU. */
OrtStatus *from_kiln(kiln_status status) {
  if (!status) return NULL;
  const OrtErrorCode code = status == KILN_INVALID_ARGUMENT ? ORT_INVALID_ARGUMENT
                            : status == KILN_UNSUPPORTED    ? ORT_NOT_IMPLEMENTED
                                                            : ORT_FAIL;
  return failure(code, "%s", kiln_last_error());
}

void report(const OrtLogger *logger, OrtLoggingLevel level, const char *format, ...) {
  char message[MESSAGE_BYTES];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  ort->ReleaseStatus(ort->Logger_LogMessage(logger, level, message, "TensorKiln", 0, "provider"));
}

static OrtStatus *out_of_memory(size_t bytes) {
  return failure(ORT_FAIL, "out of host memory: %zu more bytes were needed", bytes);
}

OrtStatus *heap_copy(const void *data, size_t bytes, void *pointer) {
  void *copy = malloc(bytes);
  if (!copy) return out_of_memory(bytes);
  *(void **)pointer = memcpy(copy, data, bytes);
  return NULL;
}

typedef struct Allocation {
  struct Allocation *older;
  max_align_t data[];
} Allocation;

OrtStatus *arena_alloc(Arena *arena, size_t count, size_t size, void *pointer) {
  Allocation *allocation = calloc(1, sizeof *allocation + count * size);
  if (!allocation) return out_of_memory(count * size);
  allocation->older = arena->newest;
  arena->newest = allocation;
  *(void **)pointer = allocation->data;
  return NULL;
}

OrtStatus *arena_copy(Arena *arena, const void *data, size_t bytes, void *pointer) {
  CHECK(arena_alloc(arena, 1, bytes, pointer));
  if (bytes) memcpy(arena->newest->data, data, bytes);
  return NULL;
}

OrtStatus *arena_string(Arena *arena, const char *text, const char **copy) {
  return arena_copy(arena, text, strlen(text) + 1, copy);
}

void arena_clear(Arena *arena) {
  Allocation *allocation = arena->newest;
  arena->newest = NULL;
  while (allocation) {
    Allocation *older = allocation->older;
    free(allocation);
    allocation = older;
  }
}
