/* What a public call holds while it runs. */
#include "api/call.h"

#include <stdlib.h>

ApiCall *api_begin(ApiCall *call) {
  call->scratch = call->product = NULL;
  call->entered = false;
  return call;
}

kiln_status api_end(ApiCall *call) {
  arena_destroy(call->scratch);
  if (call->attempt.status) arena_destroy(call->product);
  if (call->entered) gpu_leave();
  return call->attempt.status;
}

Arena *api_scratch(ApiCall *call) {
  if (!call->scratch) call->scratch = arena_create(NULL);
  return call->scratch;
}

Arena *api_product(ApiCall *call) {
  if (!call->product) call->product = arena_create(NULL);
  return call->product;
}

void api_enter(ApiCall *call, const Gpu *gpu) {
  if (!gpu || call->entered) return;
  gpu_enter(gpu);
  call->entered = true;
}

void kiln_free(void *memory) { free(memory); }
