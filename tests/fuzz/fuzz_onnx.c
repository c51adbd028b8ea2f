/* Any bytes import, or are refused for a reason that is not a fault of ours. */
#include "onnx/import.h"

#include <stdio.h>
#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  const kiln_build_options options = kiln_build_defaults();
  Arena *arena = arena_create(NULL);
  Attempt attempt;
  TRY(attempt) graph_text(arena, onnx_import(arena, &(OnnxModel){.proto = {data, size}}, &options));
  arena_destroy(arena);
  if (attempt.status != KILN_INTERNAL_ERROR) return 0;
  fprintf(stderr, "%s\n", kiln_last_error());
  abort();
}
