/* ONNX Runtime's tables, and its way with errors, memory and lists. */
#pragma once

#include <kiln.h>
#include <onnxruntime_c_api.h>

#define PROVIDER_NAME "TensorKilnExecutionProvider"
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

/* Set when the library is registered. */
extern const OrtApi *ort;
extern const OrtEpApi *ort_ep;
extern const char *ort_version;

/* A status is NULL for success; otherwise its receiver owns it. */
#define CHECK(call)                                                                                          \
  do {                                                                                                       \
    OrtStatus *const checked = (call);                                                                       \
    if (checked) return checked;                                                                             \
  } while (0)

__attribute__((format(printf, 2, 3), returns_nonnull)) OrtStatus *failure(OrtErrorCode code,
                                                                          const char *format, ...);
OrtStatus *from_kiln(kiln_status status);
__attribute__((format(printf, 3, 4))) void report(const OrtLogger *logger, OrtLoggingLevel level,
                                                  const char *format, ...);

/* Allocations that are freed together. One starts as {0}, and may lie in memory of its own. */
typedef struct Arena {
  struct Allocation *newest;
} Arena;

/* Zeroed. `pointer` is the address of the pointer to set. */
OrtStatus *arena_alloc(Arena *arena, size_t count, size_t size, void *pointer);
OrtStatus *arena_copy(Arena *arena, const void *data, size_t bytes, void *pointer);
OrtStatus *arena_string(Arena *arena, const char *text, const char **copy);
void arena_clear(Arena *arena);
/* For an object that ONNX Runtime releases on its own, through `free`. */
OrtStatus *heap_copy(const void *data, size_t bytes, void *pointer);
#define ALLOCATE(arena, pointer, count) CHECK(arena_alloc(arena, count, sizeof *(pointer), &(pointer)))

/* LIST(arena, OrtNode, nodes, Graph, Nodes, graph) declares nodes.items and nodes.count, and fills them. */
#define LIST(arena, Item, list, Owner, What, owner)                                                          \
  struct {                                                                                                   \
    const Item **items;                                                                                      \
    size_t count;                                                                                            \
  } list;                                                                                                    \
  CHECK(ort->Owner##_GetNum##What(owner, &list.count));                                                      \
  ALLOCATE(arena, list.items, list.count);                                                                   \
  CHECK(ort->Owner##_Get##What(owner, list.items, list.count))
