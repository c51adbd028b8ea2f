/* Optional shared libraries, opened at run time. One symbol list expands into a table and its loader:
 *
 *   #define THING_SYMBOLS(X) X(thingOpen) X(thingClose)
 *   typedef struct Thing { THING_SYMBOLS(LIBRARY_FIELD) } Thing;
 *
 *   #define LIBRARY_TABLE Thing
 *   static const LibrarySymbol symbols[] = {THING_SYMBOLS(LIBRARY_SYMBOL)};
 *
 * Names that a header redefines (cuMemAlloc to cuMemAlloc_v2) are looked up as redefined. */
#pragma once

#include "base/status.h"

typedef struct LibrarySymbol {
  const char *name;
  size_t offset;
} LibrarySymbol;

#define LIBRARY_QUOTE(name) #name
#define LIBRARY_FIELD(name) __typeof__(name) *(name);
#define LIBRARY_SYMBOL(name) {LIBRARY_QUOTE(name), offsetof(LIBRARY_TABLE, name)},

/* Opens the first of the NULL-terminated `files` that the system's loader finds, and fills `table`.
 * Returns false if none is installed; fails if one is, but lacks a symbol. It stays open for good. */
bool library_open(const char *const *files, const LibrarySymbol *symbols, int symbol_count, void *table);
