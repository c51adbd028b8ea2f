/* Hashing, and a hash table from byte strings to pointers. */
#pragma once

#include "base/arena.h"

/* 128 bits of xxHash: enough to stand for content in a cache. */
typedef struct Hash {
  uint64_t low, high;
} Hash;

/* Chains: pass the hash so far, or (Hash){0} to start. */
Hash hash_bytes(Hash so_far, const void *data, size_t bytes);
Hash hash_string(Hash so_far, const char *string);
Hash hash_integer(Hash so_far, int64_t value);

/* Start one as (Table){.arena = arena}. Keys are copied. */
typedef struct Table {
  Arena *arena;
  struct TableEntry **entries;
  size_t count, capacity;
} Table;

/* The key's slot, which holds NULL if the key is new. It never moves. */
void **table_slot(Table *table, const void *key, size_t key_bytes);
void *table_find(const Table *table, const void *key, size_t key_bytes);
