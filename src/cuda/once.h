/* library_open for a table that threads share. A library that was missing is looked for again. */
#pragma once

#include "base/library.h"

#include <pthread.h>
#include <stdatomic.h>

typedef struct LibraryOnce {
  pthread_mutex_t lock;
  atomic_bool opened;
} LibraryOnce;
#define LIBRARY_ONCE                                                                                         \
  { .lock = PTHREAD_MUTEX_INITIALIZER }

static inline void library_open_once(LibraryOnce *once, const char *const *files,
                                     const LibrarySymbol *symbols, int symbol_count, void *table) {
  pthread_mutex_lock(&once->lock);
  Attempt attempt;
  TRY(attempt) {
    if (!once->opened) once->opened = library_open(files, symbols, symbol_count, table);
  }
  pthread_mutex_unlock(&once->lock);
  rethrow(&attempt);
}
