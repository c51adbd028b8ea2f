#include "base/paged.h"

#include "base/integer.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/queue.h>
#include <sys/resource.h>
#include <unistd.h>

typedef struct Mapping {
  LIST_ENTRY(Mapping) link;
  char *start;
  size_t size, used;
  const Arena *owner;
} Mapping;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, Mapping) mappings;

void paged_give_back(void) {
  const Mapping *mapping;
  pthread_mutex_lock(&lock);
  LIST_FOREACH(mapping, &mappings, link) madvise(mapping->start, mapping->size, MADV_DONTNEED);
  pthread_mutex_unlock(&lock);
}

static void unmap(void *handle) {
  Mapping *mapping = handle;
  if (!mapping->start) return;
  pthread_mutex_lock(&lock);
  LIST_REMOVE(mapping, link);
  pthread_mutex_unlock(&lock);
  munmap(mapping->start, mapping->size);
}

/* All that can fail comes first, so that no descriptor is open by then. */
static Mapping *new_mapping(Arena *arena, size_t size, size_t used) {
  Mapping *mapping =
      arena_copy(arena, &(Mapping){.size = size, .used = used, .owner = arena}, sizeof *mapping);
  arena_defer(arena, unmap, mapping);
  return mapping;
}

static void *map(Mapping *mapping, int file, int protection, int sharing) {
  char *start = mmap(NULL, mapping->size, protection, sharing, file, 0);
  if (start == MAP_FAILED) return NULL;
  mapping->start = start;
  pthread_mutex_lock(&lock);
  LIST_INSERT_HEAD(&mappings, mapping, link);
  pthread_mutex_unlock(&lock);
  return start;
}

const void *paged_map(Arena *arena, int file, size_t bytes) {
  return map(new_mapping(arena, bytes, bytes), file, PROT_READ, MAP_PRIVATE);
}

/* /tmp is often memory itself. */
const char *paged_folder(void) {
  const char *chosen = getenv("TMPDIR");
  return chosen && *chosen ? chosen : "/var/tmp";
}

/* Returns errno, or 0. The space is claimed now, since a full disk would later be a signal. */
static int map_temporary(Mapping *mapping) {
  struct rlimit most;
  if (!getrlimit(RLIMIT_FSIZE, &most) && mapping->size > most.rlim_cur) return EFBIG;
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/tensorkiln-XXXXXX", paged_folder());
  const int file = mkostemp(path, O_CLOEXEC);
  if (file < 0) return errno;
  unlink(path);
  int error = posix_fallocate(file, 0, (off_t)mapping->size);
  if (!error && !map(mapping, file, PROT_READ | PROT_WRITE, MAP_SHARED)) error = errno;
  close(file);
  return error;
}

static void *from_old_file(const Arena *arena, size_t bytes) {
  char *block = NULL;
  pthread_mutex_lock(&lock);
  for (Mapping *mapping = LIST_FIRST(&mappings); mapping && !block; mapping = LIST_NEXT(mapping, link))
    if (mapping->owner == arena && mapping->size - mapping->used >= bytes)
      block = mapping->start + (mapping->used += bytes) - bytes;
  pthread_mutex_unlock(&lock);
  return block;
}

void *paged_alloc(Arena *arena, size_t bytes, size_t least_file) {
  const int64_t room = round_up((int64_t)bytes, 64);
  void *block = from_old_file(arena, (size_t)room);
  if (block) return block;
  Mapping *mapping = new_mapping(arena, (size_t)max_of(room, (int64_t)least_file), (size_t)room);
  const int error = map_temporary(mapping);
  /* Small blocks, as of a graph, are walked together and often, so they should come back in few faults. */
  if (!error && mapping->size > mapping->used) madvise(mapping->start, mapping->size, MADV_HUGEPAGE);
  errno = error;
  return mapping->start;
}
