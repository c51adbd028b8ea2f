/* Each host allocation of a build, a load, a run and a description fails in turn. */
#include <stdlib.h>

#include "unit.h"

/* y = Relu(x), over FP32 [n, 2]. */
static const char model[] =
    "\x08\x08\x3a\x29\x0a\x0c\x0a\x01x\x12\x01y\x22\x04Relu"
    "\x5a\x14\x0a\x01x\x12\x0f\x0a\x0d\x08\x01\x12\x09\x0a\x03\x12\x01n\x0a\x02\x08\x02"
    "\x62\x03\x0a\x01y\x42\x02\x10\x11";

static _Thread_local int countdown, live_blocks;
static bool replaced;

/* A sanitizer has its own allocator, which cannot be replaced. */
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
extern char __executable_start[], etext[];
void *__libc_calloc(size_t count, size_t size);
void __libc_free(void *memory);

static _Thread_local void *blocks[4096];

/* Only this program's own code is followed: system libraries may abort, and keep memory for good. */
static void *allocate(size_t count, size_t size, const char *caller) {
  if (caller < __executable_start || caller >= etext) return __libc_calloc(count, size);
  replaced = true;
  if (live_blocks == COUNT_OF(blocks) || (countdown && !--countdown)) return NULL;
  return blocks[live_blocks++] = __libc_calloc(count, size);
}

KILN_API void *calloc(size_t count, size_t size) {
  return allocate(count, size, __builtin_return_address(0));
}
KILN_API void *malloc(size_t size) { return allocate(1, size, __builtin_return_address(0)); }
KILN_API void free(void *memory) {
  for (int i = 0; i < live_blocks; i++)
    if (blocks[i] == memory) blocks[i] = blocks[--live_blocks];
  __libc_free(memory);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
#endif

static kiln_status whole_job(void) {
  kiln_build_options options = kiln_build_defaults();
  options.device = "cpu";
  kiln_engine *built = NULL, *loaded = NULL;
  kiln_context *context = NULL;
  char *json = NULL;
  const void *file = NULL;
  size_t bytes = 0;
  float x[2] = {-1, 2}, y[2] = {0};
  kiln_status status = kiln_build_from_memory(model, sizeof model - 1, &options, &built);
  if (!status) status = kiln_engine_save_to_memory(built, &file, &bytes);
  if (!status) status = kiln_engine_load_from_memory(file, bytes, NULL, &loaded);
  if (!status) status = kiln_engine_describe(loaded, &json);
  if (!status) status = kiln_context_create(loaded, &context);
  if (!status) status = kiln_context_set_shape(context, "x", 2, (int64_t[]){1, 2});
  if (!status) status = kiln_context_bind(context, "x", x, sizeof x);
  if (!status) status = kiln_context_bind(context, "y", y, sizeof y);
  if (!status) status = kiln_context_run(context);
  if (!status) assert_true(y[0] == 0 && y[1] == 2);
  kiln_free(json);
  kiln_context_destroy(context);
  kiln_engine_destroy(loaded);
  kiln_engine_destroy(built);
  return status;
}

static void every_allocation_may_fail(void **state) {
  (void)state;
  if (whole_job()) fail_msg("%s", kiln_last_error());
  if (!replaced) skip();
  int failures = 0;
  for (int nth = 1; !countdown; nth++) {
    const int before = live_blocks;
    countdown = nth;
    const kiln_status status = whole_job();
    if (status && status != KILN_OUT_OF_MEMORY) fail_msg("allocation %d: %s", nth, kiln_last_error());
    if (live_blocks != before) fail_msg("allocation %d leaks: %s", nth, kiln_last_error());
    failures += status != KILN_OK;
  }
  countdown = 0;
  assert_true(failures > 20);
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(every_allocation_may_fail)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
