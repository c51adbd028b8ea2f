#include "base/arena.h"

#include "base/integer.h"

#include <limits.h>
#include <locale.h>
#include <malloc.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#ifndef __has_feature
#define __has_feature(name) 0 /* NOLINT(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
#endif
#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
#include <sanitizer/asan_interface.h>
enum { CHUNK_BYTES = 0 }; /* every allocation gets its own red zones */
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes)
enum { CHUNK_BYTES = 32 << 10 };
#endif
enum { FIRST_CHUNK_BYTES = 4 << 10, WIDE_ALIGNMENT = 64, HUGE_PAGE = 2 << 20 };
enum { FEW_CHUNKS = 8, CROWD_OF_CHUNKS = 512, WORTH_OVERFLOW = 2 << 20 };

typedef struct Chunk {
  struct Chunk *next;
} Chunk;

typedef struct Deferred {
  struct Deferred *next;
  void (*release)(void *);
  void *handle;
} Deferred;

/* What is left of a chunk that allocations share. */
typedef struct Room {
  char *free, *end;
} Room;

struct Arena {
  Chunk *chunks;
  Room records, arrays; /* apart once there are many, so that a walk over records touches few pages */
  Deferred *deferred;
  Deferred *in_parent; /* disarmed when this arena dies first */
  size_t bytes;
  int shared_chunks;
  bool crowded; /* it has many of those, or its parent had */
  Overflow overflow;
  Arena *overflowed; /* owns what that gave */
};

static _Noreturn void out_of_memory(size_t count, size_t size) {
  fail(KILN_OUT_OF_MEMORY, "out of host memory: %.0f more bytes were needed", (double)count * (double)size);
}

static char *aligned(char *at, size_t alignment) { return at + (-(uintptr_t)at & (alignment - 1)); }

static char *from_overflow(Arena *arena, size_t bytes) {
  arena->bytes += bytes;
  if (!arena->overflow || !arena->crowded || arena->bytes < WORTH_OVERFLOW) return NULL;
  if (!arena->overflowed) arena->overflowed = calloc(1, sizeof *arena);
  return arena->overflowed ? arena->overflow(arena->overflowed, bytes) : NULL;
}

static char *add_chunk(Arena *arena, size_t bytes) {
  char *elsewhere = from_overflow(arena, bytes);
  if (elsewhere) return elsewhere;
  Chunk *chunk = calloc(1, sizeof *chunk + WIDE_ALIGNMENT + bytes);
  if (!chunk) return NULL;
  /* Weights are written once, so page faults are most of their cost. */
  if (bytes >= 2 * (size_t)HUGE_PAGE)
    madvise(aligned((char *)chunk, HUGE_PAGE), bytes - HUGE_PAGE, MADV_HUGEPAGE);
  chunk->next = arena->chunks;
  arena->chunks = chunk;
  char *room = (char *)(chunk + 1), *start = aligned(room, WIDE_ALIGNMENT);
  ASAN_POISON_MEMORY_REGION(room, start - room);
  ASAN_POISON_MEMORY_REGION(start + bytes, WIDE_ALIGNMENT - (start - room));
  return start;
}

static void *try_alloc(Arena *arena, size_t bytes) {
  if (bytes + 1 > CHUNK_BYTES / 4) return add_chunk(arena, bytes);
  const bool is_array = bytes >= 256;
  Room *room = is_array && arena->shared_chunks > FEW_CHUNKS ? &arena->arrays : &arena->records;
  char *at = room->free ? aligned(room->free, is_array ? WIDE_ALIGNMENT : 16) : NULL;
  if (!at || at + bytes > room->end) {
    /* Most arenas stay small, and a graph can have one for each node. */
    const size_t size = room->free || bytes > FIRST_CHUNK_BYTES ? CHUNK_BYTES : FIRST_CHUNK_BYTES;
    arena->crowded |= ++arena->shared_chunks > CROWD_OF_CHUNKS;
    at = add_chunk(arena, size);
    if (!at) return NULL;
    room->end = at + size;
  }
  room->free = at + bytes;
  return at;
}

void *arena_alloc(Arena *arena, size_t count, size_t size) {
  size_t bytes;
  bool sane = !__builtin_mul_overflow(count, size, &bytes) && bytes < PTRDIFF_MAX / 2;
  void *memory = sane ? try_alloc(arena, bytes) : NULL;
  if (!memory) out_of_memory(count, size);
  return memory;
}

void arena_defer(Arena *arena, void (*release)(void *), void *handle) {
  Deferred *entry = try_alloc(arena, sizeof *entry);
  if (!entry) {
    release(handle);
    out_of_memory(1, sizeof *entry);
  }
  *entry = (Deferred){arena->deferred, release, handle};
  arena->deferred = entry;
}

static void destroy_child(void *child) { arena_destroy(child); }

Arena *arena_create(Arena *parent) {
  Arena *arena = calloc(1, sizeof *arena);
  if (!arena) out_of_memory(1, sizeof *arena);
  if (parent) {
    arena_defer(parent, destroy_child, arena);
    arena->in_parent = parent->deferred;
    arena->overflow = parent->overflow;
    arena->crowded = parent->crowded;
  }
  return arena;
}

void arena_set_overflow(Arena *arena, Overflow overflow) { arena->overflow = overflow; }

void arena_destroy(Arena *arena) {
  if (!arena) return;
  if (arena->in_parent) arena->in_parent->release = NULL;
  for (Deferred *entry = arena->deferred; entry; entry = entry->next)
    if (entry->release) entry->release(entry->handle);
  for (Chunk *chunk = arena->chunks, *next; chunk; chunk = next) {
    next = chunk->next;
    free(chunk);
  }
  arena_destroy(arena->overflowed);
  /* Else the heap keeps its chunks, and those that another thread freed are not even used again. */
  if (arena->overflow && arena->shared_chunks > CROWD_OF_CHUNKS) malloc_trim(0);
  free(arena);
}

void *arena_copy(Arena *arena, const void *data, size_t bytes) {
  void *copy = arena_alloc(arena, bytes, 1);
  return bytes ? memcpy(copy, data, bytes) : copy;
}

void *arena_grow(Arena *arena, void *items, int *capacity, size_t size) {
  if (*capacity > INT_MAX / 2) out_of_memory((size_t)*capacity * 2, size);
  int grown = *capacity ? *capacity * 2 : 2;
  void *moved = arena_alloc(arena, (size_t)grown, size);
  if (*capacity) memcpy(moved, items, (size_t)*capacity * size);
  *capacity = grown;
  return moved;
}

static char *text_extend(Text *text, size_t bytes) {
  if (text->length + bytes >= text->capacity) {
    size_t capacity = (size_t)max_of((int64_t)text->capacity * 2, (int64_t)(text->length + bytes + 1));
    char *moved = arena_alloc(text->arena, capacity, 1);
    if (text->length) memcpy(moved, text->chars, text->length);
    text->chars = moved;
    text->capacity = capacity;
  }
  text->length += bytes;
  text->chars[text->length] = '\0';
  return text->chars + text->length - bytes;
}

void text_append(Text *text, const void *data, size_t bytes) {
  if (bytes) memcpy(text_extend(text, bytes), data, bytes);
}

/* Kernel source needs a decimal point, whatever the program's locale. The C locale takes no allocation. */
static int format_plainly(char *to, size_t room, const char *format, va_list arguments) {
  const locale_t plain = newlocale(LC_ALL_MASK, "C", NULL), before = uselocale(plain);
  const int length = vsnprintf(to, room, format, arguments);
  uselocale(before);
  freelocale(plain);
  return length;
}

void text_format_list(Text *text, const char *format, va_list arguments) {
  va_list again;
  va_copy(again, arguments);
  char usual[512];
  const size_t bytes = (size_t)max_of(format_plainly(usual, sizeof usual, format, again), 0);
  va_end(again);
  char *to = text_extend(text, bytes);
  if (bytes < sizeof usual)
    memcpy(to, usual, bytes);
  else
    format_plainly(to, bytes + 1, format, arguments);
}

void text_format(Text *text, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  text_format_list(text, format, arguments);
  va_end(arguments);
}

char *arena_format(Arena *arena, const char *format, ...) {
  Text text = {.arena = arena};
  va_list arguments;
  va_start(arguments, format);
  text_format_list(&text, format, arguments);
  va_end(arguments);
  return text.chars;
}
