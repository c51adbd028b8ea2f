/* One file for each entry, named by its key. It ends in a checksum, and its time says when it was last used.
 */
#include "builder/cache.h"

#include "base/file.h"
#include "base/log.h"

#include <dirent.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define ENTRY_SUFFIX ".kiln-cache"
enum { KEY_DIGITS = 32, ABANDONED_SECONDS = 3600 };

struct Cache {
  const char *folder;
  uint64_t cap;
  atomic_bool warned, grew;
};

static const char *default_folder(Arena *arena) {
  const char *base = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
  if (base && base[0] == '/') return arena_format(arena, "%s/tensorkiln", base);
  return home && home[0] ? arena_format(arena, "%s/.cache/tensorkiln", home) : NULL;
}

static void warn_once(Cache *cache) {
  if (!atomic_exchange(&cache->warned, true))
    log_message(KILN_LOG_WARNING, "the cache is not being updated: %s", kiln_last_error());
}

Cache *cache_open(Arena *arena, const kiln_build_options *options) {
  if (options->no_cache) return NULL;
  const char *folder = options->cache_dir ? options->cache_dir : default_folder(arena);
  if (!folder) {
    log_message(KILN_LOG_WARNING, "nothing is cached: HOME is not set, and no cache folder was given");
    return NULL;
  }
  if (!folder[0] || strlen(folder) > PATH_MAX - 2 * KEY_DIGITS)
    fail(KILN_INVALID_ARGUMENT, "the cache folder's name is empty or too long");
  Cache *cache = NEW(arena, Cache, 1);
  cache->folder = folder;
  cache->cap = options->cache_bytes;
  return cache;
}

static void entry_path(const Cache *cache, Hash key, char path[PATH_MAX]) {
  snprintf(path, PATH_MAX, "%s/%016" PRIx64 "%016" PRIx64 ENTRY_SUFFIX, cache->folder, key.high, key.low);
}

static void read_entry(Arena *arena, const char *path, Hash key, Bytes *content) {
  const Bytes file = file_read(arena, path);
  if (file.size < sizeof(Hash)) return;
  const size_t size = file.size - sizeof(Hash);
  const Hash checksum = hash_bytes(key, file.data, size);
  if (memcmp(&checksum, (const char *)file.data + size, sizeof checksum) == 0)
    *content = (Bytes){file.data, size};
}

Bytes cache_get(const Cache *cache, Arena *arena, Hash key) {
  Bytes content = {0};
  if (!cache) return content;
  char path[PATH_MAX];
  entry_path(cache, key, path);
  if (access(path, F_OK) != 0) return content;
  Attempt attempt;
  TRY(attempt) {
    read_entry(arena, path, key, &content);
  }
  if (content.data)
    utimensat(AT_FDCWD, path, NULL, 0);
  else
    log_message(KILN_LOG_WARNING, "ignoring %s, which is damaged or unreadable", path);
  return content;
}

void cache_put(Cache *cache, Hash key, Bytes content) {
  if (!cache || content.size > cache->cap) return;
  char path[PATH_MAX];
  entry_path(cache, key, path);
  const Hash checksum = hash_bytes(key, content.data, content.size);
  Attempt attempt;
  TRY(attempt) {
    folder_create(cache->folder);
    file_write(path, (Bytes[]){content, {&checksum, sizeof checksum}}, 2);
    cache->grew = true;
  }
  if (attempt.status) warn_once(cache);
}

typedef struct Entry {
  const char *name;
  struct timespec used;
  uint64_t bytes;
} Entry;

static int latest_first(const void *left, const void *right) {
  const struct timespec a = ((const Entry *)left)->used, b = ((const Entry *)right)->used;
  if (a.tv_sec != b.tv_sec) return a.tv_sec > b.tv_sec ? -1 : 1;
  return (a.tv_nsec < b.tv_nsec) - (a.tv_nsec > b.tv_nsec);
}

/* The folder may be one that the user keeps other files in. */
static bool is_entry(const char *name) {
  return strspn(name, "0123456789abcdef") == KEY_DIGITS && strcmp(name + KEY_DIGITS, ENTRY_SUFFIX) == 0;
}

static void trim_folder(Arena *arena, DIR *folder, uint64_t cap) {
  ARRAY(Entry) entries = {0};
  for (const struct dirent *item; (item = readdir(folder));) {
    const bool is_draft = fnmatch(".kiln-*.part", item->d_name, 0) == 0;
    struct stat status;
    if ((!is_draft && !is_entry(item->d_name)) || fstatat(dirfd(folder), item->d_name, &status, 0) != 0)
      continue;
    if (!is_draft)
      PUSH(arena, entries, (Entry){arena_format(arena, "%s", item->d_name), status.st_mtim, status.st_size});
    else if (time(NULL) - status.st_mtime > ABANDONED_SECONDS)
      unlinkat(dirfd(folder), item->d_name, 0);
  }
  if (entries.count) qsort(entries.items, (size_t)entries.count, sizeof(Entry), latest_first);
  uint64_t total = 0;
  EACH(entry, entries) {
    total += entry->bytes;
    if (total > cap) unlinkat(dirfd(folder), entry->name, 0);
  }
}

static void close_folder(void *folder) { closedir(folder); }

void cache_trim(Cache *cache) {
  if (!cache || !atomic_exchange(&cache->grew, false)) return;
  Arena *volatile arena = NULL;
  Attempt attempt;
  TRY(attempt) {
    arena = arena_create(NULL);
    DIR *folder = opendir(cache->folder);
    if (!folder) fail(KILN_IO_ERROR, "cannot list %s", cache->folder);
    arena_defer(arena, close_folder, folder);
    trim_folder(arena, folder, cache->cap);
  }
  arena_destroy(arena);
  if (attempt.status) warn_once(cache);
}
