/* Device source to cubins, through NVRTC. */
#include "cuda/compiler.h"

#include "cuda/once.h"

#include <nvrtc.h>
#include <stdio.h>

/* clang-format off */
#define NVRTC_SYMBOLS(X) \
  X(nvrtcVersion) X(nvrtcGetErrorString) X(nvrtcCreateProgram) X(nvrtcDestroyProgram) X(nvrtcCompileProgram) \
  X(nvrtcGetProgramLogSize) X(nvrtcGetProgramLog) X(nvrtcGetCUBINSize) X(nvrtcGetCUBIN)
/* clang-format on */

typedef struct Nvrtc {
  NVRTC_SYMBOLS(LIBRARY_FIELD)
} Nvrtc;
static Nvrtc nvrtc;

#define LIBRARY_TABLE Nvrtc
static const LibrarySymbol symbols[] = {NVRTC_SYMBOLS(LIBRARY_SYMBOL)};

#define NVRTC(call) check(nvrtc.call)
#define LANGUAGE_FLAG "--std=c++17"

static void check(nvrtcResult result) {
  if (result == NVRTC_SUCCESS) return;
  fail(result == NVRTC_ERROR_OUT_OF_MEMORY ? KILN_OUT_OF_MEMORY : KILN_DEVICE_ERROR, "NVRTC failed: %s",
       nvrtc.nvrtcGetErrorString(result));
}

static void open_nvrtc(void) {
  static LibraryOnce once = LIBRARY_ONCE;
  static const char *const files[] = {"libnvrtc.so.13", "libnvrtc.so.12", "/usr/local/cuda/lib64/libnvrtc.so",
                                      NULL};
  library_open_once(&once, files, symbols, COUNT_OF(symbols), &nvrtc);
  if (!once.opened)
    fail(KILN_DEVICE_ERROR, "building for a GPU needs NVRTC (libnvrtc.so.13 or libnvrtc.so.12): install the "
                            "CUDA toolkit, or add the folder that holds it to LD_LIBRARY_PATH");
}

/* As 13000. */
static int nvrtc_version(void) {
  int major, minor;
  NVRTC(nvrtcVersion(&major, &minor));
  return 1000 * major + 10 * minor;
}

/* NVRTC opens this by name, but the copy in NVIDIA's wheel does not look beside itself. Our run path does. */
static void open_builtins(void) {
  static LibraryOnce once = LIBRARY_ONCE;
  const int version = nvrtc_version();
  char file[64];
  snprintf(file, sizeof file, "libnvrtc-builtins.so.%d.%d", version / 1000, version % 1000 / 10);
  library_open_once(&once, (const char *[]){file, NULL}, NULL, 0, NULL);
}

Hash compiler_identity(void) {
  open_nvrtc();
  Hash hash = hash_string(hash_integer((Hash){0}, nvrtc_version()), LANGUAGE_FLAG);
  for (int i = 0; i < kernel_file_count; i++)
    hash = hash_string(hash_string(hash, kernel_files[i].path), kernel_files[i].text);
  return hash;
}

static void destroy_program(void *handle) {
  nvrtcProgram program = handle;
  nvrtc.nvrtcDestroyProgram(&program);
}

static Bytes compile(Arena *arena, Arena *scratch, const char *source, int sm) {
  const char **paths = NEW(scratch, const char *, kernel_file_count);
  const char **texts = NEW(scratch, const char *, kernel_file_count);
  for (int i = 0; i < kernel_file_count; i++) {
    paths[i] = kernel_files[i].path;
    texts[i] = kernel_files[i].text;
  }
  nvrtcProgram program;
  NVRTC(nvrtcCreateProgram(&program, source, "kernel.cu", kernel_file_count, texts, paths));
  arena_defer(scratch, destroy_program, program);

  /* wgmma exists only in Hopper's own variant of the architecture. */
  const char *flags[] = {arena_format(scratch, "--gpu-architecture=sm_%d%s", sm, sm == 90 ? "a" : ""),
                         LANGUAGE_FLAG, "--no-cache", "--minimal"};
  /* From 12.9 on NVRTC keeps a cache, which would repeat ours and ignore the user's options for it.
   * Its front end serves one thread at a time, so it is spared the declarations that no kernel uses. */
  const int flag_count = COUNT_OF(flags) - (nvrtc_version() < 12090 ? 2 : 0);
  nvrtcResult result = nvrtc.nvrtcCompileProgram(program, flag_count, flags);
  size_t bytes;
  if (result != NVRTC_SUCCESS) {
    NVRTC(nvrtcGetProgramLogSize(program, &bytes));
    char *log = NEW(scratch, char, bytes + 1);
    NVRTC(nvrtcGetProgramLog(program, log));
    fail(result == NVRTC_ERROR_COMPILATION ? KILN_INTERNAL_ERROR : KILN_DEVICE_ERROR,
         "NVRTC could not compile a kernel for sm_%d (%s):\n%s", sm, nvrtc.nvrtcGetErrorString(result), log);
  }
  NVRTC(nvrtcGetCUBINSize(program, &bytes));
  char *cubin = NEW(arena, char, bytes);
  NVRTC(nvrtcGetCUBIN(program, cubin));
  return (Bytes){cubin, bytes};
}

Bytes compiler_compile(Arena *arena, const char *source, int sm) {
  open_nvrtc();
  open_builtins();
  Arena *scratch = arena_create(arena);
  Bytes cubin = compile(arena, scratch, source, sm);
  arena_destroy(scratch);
  return cubin;
}
