#include "builder/rig.h"

#include "base/integer.h"
#include "base/log.h"

#include <math.h>

enum { NOISE_THREADS = 256 };

/* As in kernels/tuning/noise.cu. */
typedef enum NoiseKind { RAW, FLOAT32, FLOAT16, BFLOAT16, FLOAT8, SIGNED_LEVELS, UNSIGNED_LEVELS } NoiseKind;

typedef struct NoiseParams {
  CUdeviceptr data, expected, verdict;
  int64_t count, width, pitch;
  NoiseKind kind;
  uint32_t seed;
  float outlier;
} NoiseParams;

typedef struct Verdict {
  float error, largest;
  uint32_t outliers;
} Verdict;

Rig *rig_create(Arena *arena, Kernels *kernels, const DimPool *dims) {
  const Gpu *gpu = kernels->gpu;
  Rig *rig = NEW(arena, Rig, 1);
  *rig = (Rig){.arena = arena,
               .kernels = kernels,
               .dims = dims,
               .noise = kernels_find(kernels, "#include \"tuning/noise.cu\"\n", 0),
               .stream = gpu_stream(arena, gpu),
               .start = gpu_event(arena, gpu, true),
               .end = gpu_event(arena, gpu, true),
               .sweep = gpu_alloc(arena, gpu, 2 * (size_t)gpu->info.l2_bytes),
               .verdict = gpu_alloc(arena, gpu, sizeof(Verdict))};
  kernels_want(kernels, rig->noise);
  return rig;
}

void rig_reset(Rig *rig) {
  CU(cuStreamSynchronize(rig->stream));
  arena_destroy(rig->round);
  rig->round = arena_create(rig->arena);
  EACH(slab, rig->slabs) slab->used = 0;
}

CUdeviceptr rig_take(Rig *rig, int64_t bytes) {
  bytes = round_up(max_of(bytes, 1), BUFFER_ALIGNMENT);
  EACH(slab, rig->slabs)
    if (slab->used + bytes <= slab->bytes) return slab->start + (CUdeviceptr)((slab->used += bytes) - bytes);
  const int64_t size = max_of(bytes, rig->kernels->gpu->info.l2_bytes);
  PUSH(rig->arena, rig->slabs, (Slab){gpu_alloc(rig->arena, rig->kernels->gpu, (size_t)size), size, bytes});
  return rig->slabs.items[rig->slabs.count - 1].start;
}

CUdeviceptr rig_upload(Rig *rig, Bytes constant) {
  const CUdeviceptr copy = rig_take(rig, (int64_t)constant.size);
  gpu_upload(copy, constant, rig->stream);
  return copy;
}

static NoiseKind noise_kind(kiln_type type) {
  switch (type) {
  case KILN_FLOAT32: return FLOAT32;
  case KILN_FLOAT16: return FLOAT16;
  case KILN_BFLOAT16: return BFLOAT16;
  case KILN_FLOAT8_E4M3: return FLOAT8;
  case KILN_INT8: return SIGNED_LEVELS;
  case KILN_UINT8: return UNSIGNED_LEVELS;
  default: return RAW;
  }
}

/* Fills `data` or, given `expected`, compares the two. */
static void run_noise(Rig *rig, const Noise *noise, CUdeviceptr data, CUdeviceptr expected, double outlier) {
  const NoiseKind kind = noise_kind(noise->type);
  const int64_t element_bytes = kind == RAW ? 1 : (int64_t)kiln_type_size(noise->type);
  NoiseParams params = {data,          expected,     rig->verdict, noise->bytes / element_bytes,
                        noise->width,  noise->pitch, kind,         noise->seed,
                        (float)outlier};
  const int64_t blocks = min_of(ceil_div(params.count + 1, 16 * (int64_t)NOISE_THREADS),
                                8 * (int64_t)rig->kernels->gpu->info.multiprocessors);
  const CUlaunchConfig config = {(unsigned)blocks, 1, 1, NOISE_THREADS, 1, 1, .hStream = rig->stream};
  CU(cuLaunchKernelEx(&config, kernels_function(rig->kernels, rig->noise), (void *[]){&params}, NULL));
}

void rig_fill(Rig *rig, CUdeviceptr data, const Noise *noise) { run_noise(rig, noise, data, 0, 0); }

static Verdict compare(Rig *rig, CUdeviceptr data, CUdeviceptr expected, const Noise *noise, double outlier) {
  Verdict verdict;
  CU(cuMemsetD8Async(rig->verdict, 0, sizeof verdict, rig->stream));
  run_noise(rig, noise, data, expected, outlier);
  CU(cuMemcpyAsync((CUdeviceptr)&verdict, rig->verdict, sizeof verdict, rig->stream));
  CU(cuStreamSynchronize(rig->stream));
  return verdict;
}

bool rig_agree(Rig *rig, CUdeviceptr data, CUdeviceptr expected, const Noise *noise, Tolerance tolerance) {
  const Verdict first = compare(rig, data, expected, noise, INFINITY);
  const double usual = tolerance.usual * first.largest;
  if (first.error <= usual) return true;
  const double share = compare(rig, data, expected, noise, usual).outliers *
                       (double)kiln_type_size(noise->type) / (double)noise->bytes;
  log_message(KILN_LOG_DEBUG,
              "a share of %.2g is off by more than %g of the largest result, and at most by %.3g", share,
              tolerance.usual, first.error / first.largest);
  return share <= tolerance.rare_share && first.error <= tolerance.rare * first.largest;
}

Runs rig_prepare(Rig *rig, Arena *arena, const Steps *steps, const CUfunction *functions,
                 CUdeviceptr *addresses) {
  Libraries *libraries = rig->kernels->libraries ? rig->kernels->libraries->libraries : NULL;
  return (Runs){launcher_create(arena, rig->kernels->gpu, rig->dims, steps, functions, libraries),
                dim_values_create(arena, rig->dims), addresses};
}

void rig_launch(Rig *rig, const Runs *runs) {
  launcher_run(runs->launcher, runs->sizes, runs->addresses, true, rig->stream);
}

double rig_seconds(Rig *rig, const Runs *runs, int repeats) {
  float milliseconds;
  /* This also keeps the card busy while the launches are queued. */
  CU(cuMemsetD8Async(rig->sweep, 0, 2 * (size_t)rig->kernels->gpu->info.l2_bytes, rig->stream));
  CU(cuEventRecord(rig->start, rig->stream));
  for (int i = 0; i < repeats; i++)
    launcher_run(runs->launcher, runs->sizes, runs->addresses, false, rig->stream);
  CU(cuEventRecord(rig->end, rig->stream));
  CU(cuEventSynchronize(rig->end));
  CU(cuEventElapsedTime(&milliseconds, rig->start, rig->end));
  return 1e-3 * milliseconds;
}
