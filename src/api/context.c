/* The public functions on contexts. */
#include "api/call.h"

#include "runtime/report.h"

kiln_status kiln_context_create(const kiln_engine *engine, kiln_context **context) {
  API_BODY({
    REQUIRE_ARGUMENT(context);
    *context = NULL;
    REQUIRE_ARGUMENT(engine);
    api_enter(call, engine->gpu);
    *context = context_create(api_product(call), engine);
  });
}

void kiln_context_destroy(kiln_context *context) {
  if (context) arena_destroy(context->arena);
}

static int find_tensor(const kiln_context *context, const char *name) {
  if (!context || !name) fail(KILN_INVALID_ARGUMENT, "the context or the tensor's name is NULL");
  return engine_find_tensor(context->engine, name);
}

kiln_status kiln_context_set_shape(kiln_context *context, const char *name, int rank, const int64_t *dims) {
  API_BODY({
    if (rank) REQUIRE_ARGUMENT(dims);
    context_set_shape(context, find_tensor(context, name), rank, dims);
  });
}

kiln_status kiln_context_get_shape(kiln_context *context, const char *name, int *rank, int64_t *dims) {
  API_BODY({
    REQUIRE_ARGUMENT(rank);
    REQUIRE_ARGUMENT(dims);
    const int tensor = find_tensor(context, name);
    context_get_shape(context, tensor, dims);
    *rank = context->engine->tensors[tensor].rank;
  });
}

kiln_status kiln_context_max_bytes(kiln_context *context, const char *name, size_t *bytes) {
  API_BODY({
    REQUIRE_ARGUMENT(bytes);
    const int tensor = find_tensor(context, name);
    context_check_shapes(context);
    *bytes = context->bindings[tensor].needed;
  });
}

kiln_status kiln_context_bind(kiln_context *context, const char *name, void *data, size_t bytes) {
  API_BODY(context_bind(context, find_tensor(context, name), data, bytes));
}

static const Backend *start_run(ApiCall *call, kiln_context *context) {
  if (!context) fail(KILN_INVALID_ARGUMENT, "the context is NULL");
  context_check(context);
  api_enter(call, context->engine->gpu);
  context->has_run = false;
  return context->engine->backend;
}

kiln_status kiln_context_enqueue(kiln_context *context, void *stream) {
  API_BODY({
    start_run(call, context)->enqueue(context, stream);
    context->has_run = true;
  });
}

kiln_status kiln_context_run(kiln_context *context) {
  API_BODY({
    start_run(call, context)->run(context);
    context->has_run = true;
  });
}

kiln_status kiln_context_time(kiln_context *context, int repeats, double *milliseconds) {
  API_BODY({
    REQUIRE_ARGUMENT(milliseconds);
    if (repeats < 1) fail(KILN_INVALID_ARGUMENT, "timing needs at least one repeat, not %d", repeats);
    *milliseconds = 1e3 * start_run(call, context)->time(context, repeats) / repeats;
    context->has_run = true;
  });
}

kiln_status kiln_context_profile(kiln_context *context, char **json) {
  API_BODY({
    REQUIRE_ARGUMENT(json);
    const Backend *backend = start_run(call, context);
    json_t *report = report_create(api_scratch(call), context->engine);
    backend->profile(context, api_scratch(call), report);
    context->has_run = true;
    *json = report_text(report);
  });
}
