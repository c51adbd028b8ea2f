/* What every entry point shares: the lock, errors, handles, counts and failures on demand. */
#include "driver.h"

#include <pthread.h>
#include <search.h>
#include <stdarg.h>
#include <stdio.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

enum { NAME_BYTES = 64, MAX_FUNCTIONS = 128 };
static struct {
  const char *function;
  long count;
} calls[MAX_FUNCTIONS];
static struct {
  char function[NAME_BYTES];
  long countdown;
  CUresult code;
} planned;
static long refusals, handle_count;
static void *handles;

static _Thread_local CUresult last_code;
static _Thread_local char last_reason[4096];

long setting(const char *name, long otherwise) {
  char variable[NAME_BYTES];
  snprintf(variable, sizeof variable, "KILN_EMULATOR_%s", name);
  const char *text = getenv(variable);
  return text && *text ? strtol(text, NULL, 0) : otherwise;
}

static bool is_named(const char *function, const char *name) {
  const size_t length = strcspn(function, "_");
  return strlen(name) == length && !strncmp(function, name, length);
}

void emulator_fail(const char *function, long nth, CUresult code) {
  snprintf(planned.function, NAME_BYTES, "%s", function ? function : "");
  planned.countdown = nth;
  planned.code = code;
}

__attribute__((constructor)) static void start(void) {
  machine_start();
  if (getenv("KILN_EMULATOR_FAIL") || getenv("KILN_EMULATOR_FAIL_AT"))
    emulator_fail(getenv("KILN_EMULATOR_FAIL"), setting("FAIL_AT", 1),
                  setting("FAIL_WITH", CUDA_ERROR_UNKNOWN));
}

long emulator_calls(const char *function) {
  long count = 0;
  for (int i = 0; calls[i].function; i++)
    if (!function || is_named(calls[i].function, function)) count += calls[i].count;
  return count;
}

long emulator_live_handles(void) { return handle_count + allocation_count(); }
long emulator_refusals(void) { return refusals; }

CUresult begin_call(const char *function, CallKind kind) {
  pthread_mutex_lock(&lock);
  int i = 0;
  while (calls[i].function && calls[i].function != function) i++;
  calls[i].function = function;
  calls[i].count++;
  last_code = CUDA_SUCCESS;
  /* A release needs its context, so that too is spared. */
  const bool releases = kind == RELEASING || is_named(function, "cuCtxPushCurrent");
  const bool chosen = *planned.function ? is_named(function, planned.function) : !releases;
  if (chosen && planned.countdown > 0 && !--planned.countdown) return planned.code;
  if (kind != ANY_TIME && current_device() < 0)
    return refuse(CUDA_ERROR_INVALID_CONTEXT, "%s was called with no current context", function);
  return CUDA_SUCCESS;
}

void end_call(const CUresult *result) {
  (void)result;
  pthread_mutex_unlock(&lock);
}

/* ---- Errors ---- */

CUresult explain(CUresult code, const char *reason) {
  snprintf(last_reason, sizeof last_reason, "%s", reason);
  return last_code = code;
}

CUresult refuse(CUresult code, const char *format, ...) {
  char reason[sizeof last_reason];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(reason, sizeof reason, format, arguments);
  va_end(arguments);
  fprintf(stderr, "emulator: error: %s\n", reason);
  refusals++;
  return explain(code, reason);
}

#define ERROR(name, text)                                                                                    \
  { CUDA_ERROR_##name, "CUDA_ERROR_" #name, text }
static const struct Error {
  CUresult code;
  const char *name, *text;
} errors[] = {
    {CUDA_SUCCESS, "CUDA_SUCCESS", "no error"},
    ERROR(INVALID_VALUE, "invalid argument"),
    ERROR(OUT_OF_MEMORY, "out of memory"),
    ERROR(NO_DEVICE, "no device"),
    ERROR(INVALID_DEVICE, "invalid device ordinal"),
    ERROR(INVALID_IMAGE, "invalid kernel image"),
    ERROR(INVALID_CONTEXT, "invalid context"),
    ERROR(NO_BINARY_FOR_GPU, "no kernel image for this device"),
    ERROR(INVALID_HANDLE, "invalid handle"),
    ERROR(NOT_FOUND, "symbol not found"),
    ERROR(NOT_READY, "not ready"),
    ERROR(ILLEGAL_ADDRESS, "illegal memory access"),
    ERROR(LAUNCH_FAILED, "launch failure"),
    ERROR(NOT_SUPPORTED, "not supported"),
    ERROR(STREAM_CAPTURE_UNSUPPORTED, "not permitted while the stream is capturing"),
    ERROR(UNKNOWN, "unknown error"),
};

static const struct Error *find_error(CUresult code) {
  const struct Error *error = errors;
  while (error->code != code && error->code != CUDA_ERROR_UNKNOWN) error++;
  return error;
}

CUresult cuGetErrorName(CUresult error, const char **pStr) {
  *pStr = find_error(error)->name;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **pStr) {
  *pStr = error && error == last_code ? last_reason : find_error(error)->text;
  return CUDA_SUCCESS;
}

/* ---- Handles ---- */

static const char *const kind_names[] = {"stream", "event", "module or function", "graph",
                                         "executable graph"};

static int compare_addresses(const void *a, const void *b) { return (a > b) - (a < b); }

void *handle_create(HandleKind kind, size_t bytes) {
  Handle *handle = calloc(1, bytes);
  *handle = (Handle){kind, current_device()};
  tsearch(handle, &handles, compare_addresses);
  handle_count++;
  return handle;
}

void handle_destroy(void *handle) {
  tdelete(handle, &handles, compare_addresses);
  handle_count--;
  free(handle);
}

CUresult handle_check(const void *handle, HandleKind kind) {
  if (tfind(handle, &handles, compare_addresses) && ((const Handle *)handle)->kind == kind)
    return CUDA_SUCCESS;
  return refuse(CUDA_ERROR_INVALID_HANDLE, "%p is not a live %s", handle, kind_names[kind]);
}

CUresult handle_check_local(const void *handle, HandleKind kind) {
  PASS_ON(handle_check(handle, kind));
  const int device = ((const Handle *)handle)->device;
  if (device == current_device()) return CUDA_SUCCESS;
  return refuse(CUDA_ERROR_INVALID_HANDLE, "a %s of device %d is used on device %d", kind_names[kind], device,
                current_device());
}
