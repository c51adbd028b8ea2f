#include "base/status.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum { MESSAGE_BYTES = 8192 };

static _Thread_local Attempt *innermost;
static _Thread_local char message[MESSAGE_BYTES];

const char *kiln_last_error(void) { return message; }

void attempt_begin(Attempt *attempt) {
  attempt->outer = innermost;
  attempt->running = true;
  attempt->status = KILN_OK;
  innermost = attempt;
}

void attempt_end(Attempt *attempt) {
  attempt->running = false;
  innermost = attempt->outer;
}

static _Noreturn void unwind(kiln_status status) {
  innermost->status = status;
  longjmp(innermost->jump, 1);
}

void fail(kiln_status status, const char *format, ...) {
  char text[MESSAGE_BYTES]; /* the arguments may point into `message` */
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  memcpy(message, text, strlen(text) + 1);
  unwind(status);
}

void rethrow_within(const Attempt *attempt, const char *format, ...) {
  if (!attempt->status) return;
  char context[1024];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(context, sizeof context, format, arguments);
  va_end(arguments);
  fail(attempt->status, "%s: %s", context, message);
}

void rethrow(const Attempt *attempt) {
  if (attempt->status) unwind(attempt->status);
}
