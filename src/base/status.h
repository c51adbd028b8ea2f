/* Failure unwinds to the nearest TRY. Memory and handles belong to arenas, so nothing leaks on the way. */
#pragma once

#include "kiln.h"

#include <setjmp.h>

#define PRINTF_LIKE(at) __attribute__((format(printf, at, (at) + 1)))

typedef struct Attempt {
  jmp_buf jump;
  struct Attempt *outer;
  bool running;
  kiln_status status;
} Attempt;

/* Attempt attempt;
 * TRY(attempt) { ... }
 * if (attempt.status) ...
 *
 * Never leave the block by return, break or goto. A local that the block assigns is unreliable after a
 * failure. A thread or OpenMP region that can fail needs a TRY of its own. */
#define TRY(attempt)                                                                                         \
  for (attempt_begin(&(attempt)); (attempt).running; attempt_end(&(attempt)))                                \
    if (setjmp((attempt).jump) == 0)

void attempt_begin(Attempt *attempt);
void attempt_end(Attempt *attempt);

/* The message names the cause and, where there is one, the way out. It may quote kiln_last_error(). */
_Noreturn void fail(kiln_status status, const char *format, ...) PRINTF_LIKE(2);

/* Passes on a caught failure, if there was one, with "context: " before its message. */
void rethrow_within(const Attempt *attempt, const char *format, ...) PRINTF_LIKE(2);
void rethrow(const Attempt *attempt);

/* For what only a bug of ours can break. */
#define ASSERT(condition)                                                                                    \
  ((condition) ? (void)0                                                                                     \
               : fail(KILN_INTERNAL_ERROR, "internal error at %s:%d: %s", __FILE__, __LINE__, #condition))
