/* cmocka, an arena for a program's tests, and a check on failures. */
#pragma once

#include "base/arena.h"

#include <string.h>

#include <cmocka.h>

static Arena *arena;

static inline int create_arena(void **state) {
  (void)state;
  arena = arena_create(NULL);
  return 0;
}

static inline int destroy_arena(void **state) {
  (void)state;
  arena_destroy(arena);
  return 0;
}

#define assert_fails(statement, expected, words)                                                             \
  do {                                                                                                       \
    Attempt failing;                                                                                         \
    TRY(failing) {                                                                                           \
      statement;                                                                                             \
    }                                                                                                        \
    assert_int_equal(failing.status, expected);                                                              \
    if (!strstr(kiln_last_error(), words)) fail_msg("\"%s\" lacks \"%s\"", kiln_last_error(), words);        \
  } while (0)
