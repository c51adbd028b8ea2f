/* The edge of the library: a public function turns failure into a status, and leaves nothing behind. */
#pragma once

#include "cuda/driver.h"

typedef struct ApiCall {
  Attempt attempt;
  Arena *scratch, *product;
  bool entered;
} ApiCall;

/* The body of a public function. The statements may use `call`. */
#define API_BODY(...)                                                                                        \
  ApiCall call_state, *const call = api_begin(&call_state);                                                  \
  TRY(call->attempt) {                                                                                       \
    __VA_ARGS__;                                                                                             \
  }                                                                                                          \
  return api_end(call)

#define REQUIRE_ARGUMENT(pointer)                                                                            \
  ((pointer) ? (void)0 : fail(KILN_INVALID_ARGUMENT, "%s: %s is NULL", __func__, #pointer))

ApiCall *api_begin(ApiCall *call);
kiln_status api_end(ApiCall *call);

/* Dies with the call. */
Arena *api_scratch(ApiCall *call);
/* For what the call makes: dies only if the call fails. */
Arena *api_product(ApiCall *call);
/* Enters the GPU, if there is one, until the call ends. */
void api_enter(ApiCall *call, const Gpu *gpu);
