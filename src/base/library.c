#include "base/library.h"

#include "base/log.h"

#include <dlfcn.h>
#include <string.h>

bool library_open(const char *const *files, const LibrarySymbol *symbols, int symbol_count, void *table) {
  for (; *files; files++) {
    void *library = dlopen(*files, RTLD_NOW | RTLD_LOCAL);
    if (!library) {
      log_message(KILN_LOG_DEBUG, "%s", dlerror());
      continue;
    }
    for (int i = 0; i < symbol_count; i++) {
      void *address = dlsym(library, symbols[i].name);
      if (!address) fail(KILN_UNSUPPORTED, "%s is too old: it lacks %s", *files, symbols[i].name);
      memcpy((char *)table + symbols[i].offset, &address, sizeof address);
    }
    return true;
  }
  return false;
}
