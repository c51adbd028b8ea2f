#include "image/gpu_decoder.h"

#include "base/integer.h"
#include "base/log.h"
#include "cuda/once.h"

#ifdef NVJPEG_HEADER
#include NVJPEG_HEADER

#include <sys/stat.h>

/* clang-format off */
#define NVJPEG_SYMBOLS(X) \
  X(nvjpegCreateEx) X(nvjpegDestroy) X(nvjpegJpegStateCreate) X(nvjpegJpegStateDestroy) \
  X(nvjpegJpegStreamCreate) X(nvjpegJpegStreamDestroy) X(nvjpegJpegStreamParseHeader) \
  X(nvjpegSetDeviceMemoryPadding) X(nvjpegSetPinnedMemoryPadding) \
  X(nvjpegDecodeBatchedSupported) X(nvjpegDecodeBatchedInitialize) X(nvjpegDecodeBatched)
/* clang-format on */

typedef struct Nvjpeg {
  NVJPEG_SYMBOLS(LIBRARY_FIELD)
} Nvjpeg;
static Nvjpeg nvjpeg;

#define LIBRARY_TABLE Nvjpeg
static const LibrarySymbol symbols[] = {NVJPEG_SYMBOLS(LIBRARY_SYMBOL)};

enum {
  BYTES_TO_REPAY_START = 64 << 20, /* what a thread decodes in the time that nvJPEG takes to start */
  SAMPLED_FILES = 16,
  MIN_HYBRID_BATCH = 51, /* below this, nvJPEG decodes Huffman codes on the calling thread alone */
  PICTURE_ALIGNMENT = 256,
  MEMORY_PADDING = 1 << 20 /* spares nvJPEG a new allocation for each slightly larger batch */
};

struct GpuDecoder {
  const ImageDevice *device;
  kiln_decoder choice;
  pthread_mutex_t lock;
  CUstream stream;
  Store *pixels;
  Span decoding, preprocessing;

  bool tried, started, hardware;
  nvjpegHandle_t handle;
  nvjpegJpegState_t state;
  nvjpegJpegStream_t header;
  int batch_size; /* that `state` is set up for, or 0 */
};

typedef struct Batch {
  GpuDecoder *decoder;
  Arena *scratch;
  GpuJpeg *jpegs;
  int count;
  const kiln_preprocessing *preprocessing;
  const kiln_image_tensor *tensor;
  kiln_stage_times *times;
} Batch;

static bool open_nvjpeg(void) {
  static LibraryOnce once = LIBRARY_ONCE;
  static const char *const files[] = {"libnvjpeg.so.13", "libnvjpeg.so.12",
                                      "/usr/local/cuda/lib64/libnvjpeg.so", NULL};
  library_open_once(&once, files, symbols, COUNT_OF(symbols), &nvjpeg);
  return once.opened;
}

static double estimate_bytes(const kiln_image_file *files, size_t count) {
  const size_t step = count / SAMPLED_FILES + 1;
  double bytes = 0;
  for (size_t i = 0; i < count; i += step) {
    struct stat status = {.st_size = (off_t)files[i].bytes};
    if (files[i].data || (files[i].name && stat(files[i].name, &status) == 0))
      bytes += (double)status.st_size * (double)step;
  }
  return bytes;
}

bool gpu_decoder_wanted(const ImageDevice *device, kiln_decoder choice, const kiln_image_file *files,
                        size_t file_count, int threads) {
  if (choice == KILN_DECODER_CPU) return false;
  if (choice == KILN_DECODER_AUTO)
    return device->gpu && estimate_bytes(files, file_count) >= (double)threads * BYTES_TO_REPAY_START &&
           open_nvjpeg();
  if (!device->gpu) fail(KILN_INVALID_ARGUMENT, "the hardware and hybrid decoders need a GPU");
  if (!open_nvjpeg())
    fail(KILN_DEVICE_ERROR,
         "this decoder needs nvJPEG (libnvjpeg.so.13 or libnvjpeg.so.12): install the CUDA "
         "toolkit, or add the folder that holds it to LD_LIBRARY_PATH");
  return true;
}

static void stop(void *state) {
  GpuDecoder *decoder = state;
  if (!decoder->handle || driver.cuCtxPushCurrent(decoder->device->gpu->context) != CUDA_SUCCESS) return;
  if (decoder->header) nvjpeg.nvjpegJpegStreamDestroy(decoder->header);
  if (decoder->state) nvjpeg.nvjpegJpegStateDestroy(decoder->state);
  nvjpeg.nvjpegDestroy(decoder->handle);
  gpu_leave();
  decoder->handle = NULL;
  decoder->header = NULL;
  decoder->state = NULL;
}

GpuDecoder *gpu_decoder_create(Arena *arena, const ImageDevice *device, kiln_decoder choice) {
  GpuDecoder *decoder = NEW(arena, GpuDecoder, 1);
  *decoder = (GpuDecoder){.device = device,
                          .choice = choice,
                          .lock = PTHREAD_MUTEX_INITIALIZER,
                          .stream = device_stream(arena, device),
                          .pixels = store_create(arena, device, false),
                          .decoding = span_create(arena, device),
                          .preprocessing = span_create(arena, device)};
  arena_defer(arena, stop, decoder);
  return decoder;
}

static nvjpegStatus_t start_backend(GpuDecoder *decoder, nvjpegBackend_t backend) {
  nvjpegHandle_t handle;
  nvjpegStatus_t status =
      nvjpeg.nvjpegCreateEx(backend, NULL, NULL, NVJPEG_FLAGS_UPSAMPLING_WITH_INTERPOLATION, &handle);
  if (status) return status;
  decoder->handle = handle;
  status = nvjpeg.nvjpegSetDeviceMemoryPadding(MEMORY_PADDING, handle);
  if (!status) status = nvjpeg.nvjpegSetPinnedMemoryPadding(MEMORY_PADDING, handle);
  if (!status) status = nvjpeg.nvjpegJpegStateCreate(handle, &decoder->state);
  if (!status) status = nvjpeg.nvjpegJpegStreamCreate(handle, &decoder->header);
  if (status) stop(decoder);
  decoder->started = !status;
  decoder->hardware = backend == NVJPEG_BACKEND_HARDWARE;
  return status;
}

static void start(GpuDecoder *decoder) {
  const double begun = seconds_now();
  nvjpegStatus_t status = NVJPEG_STATUS_ARCH_MISMATCH;
  if (decoder->choice != KILN_DECODER_HYBRID) status = start_backend(decoder, NVJPEG_BACKEND_HARDWARE);
  if (status && decoder->choice != KILN_DECODER_HARDWARE)
    status = start_backend(decoder, NVJPEG_BACKEND_GPU_HYBRID);
  if (status && decoder->choice != KILN_DECODER_AUTO)
    fail(KILN_DEVICE_ERROR, "nvJPEG did not start (status %d)%s", status,
         status == NVJPEG_STATUS_ARCH_MISMATCH ? ": this GPU lacks that decoder" : "");
  decoder->tried = true;
  if (status)
    log_message(KILN_LOG_WARNING, "nvJPEG did not start (status %d), so the CPU decodes", status);
  else
    log_message(KILN_LOG_DEBUG, "nvJPEG's %s decoder started in %.3f s",
                decoder->hardware ? "hardware" : "hybrid", seconds_now() - begun);
}

static void start_once(void *decoder) {
  if (!((GpuDecoder *)decoder)->tried) start(decoder);
}

bool gpu_decoder_is_hardware(GpuDecoder *decoder) {
  device_call(decoder->device, &decoder->lock, start_once, decoder);
  return decoder->started && decoder->hardware;
}

static bool takes(const GpuDecoder *decoder, Bytes content) {
  if (!decoder->hardware) return true;
  int refused = 1;
  return !nvjpeg.nvjpegJpegStreamParseHeader(decoder->handle, content.data, content.size, decoder->header) &&
         !nvjpeg.nvjpegDecodeBatchedSupported(decoder->handle, decoder->header, &refused) && !refused;
}

/* Queues the files, and points their pictures at the pixels. One bad file fails them all. */
static bool queue_decoding(const Batch *batch, GpuJpeg **jpegs, int count) {
  GpuDecoder *decoder = batch->decoder;
  const unsigned char **contents = NEW(batch->scratch, const unsigned char *, count);
  size_t *sizes = NEW(batch->scratch, size_t, count), *offsets = NEW(batch->scratch, size_t, count + 1);
  nvjpegImage_t *targets = NEW(batch->scratch, nvjpegImage_t, count);
  for (int i = 0; i < count; i++) {
    jpegs[i]->entry.picture.image.format = KILN_RGB; /* also for grey files: a batch has one format */
    const size_t bytes = picture_packed_bytes(&jpegs[i]->entry.picture);
    offsets[i + 1] = offsets[i] + (size_t)round_up((int64_t)bytes, PICTURE_ALIGNMENT);
  }
  char *pixels = store_reserve(decoder->pixels, offsets[count]);
  for (int i = 0; i < count; i++) {
    Picture *picture = &jpegs[i]->entry.picture;
    *picture = picture_packed_at(picture, pixels + offsets[i]);
    contents[i] = jpegs[i]->content.data;
    sizes[i] = jpegs[i]->content.size;
    targets[i] = (nvjpegImage_t){{picture->image.data}, {picture->image.pitch}};
  }
  nvjpegStatus_t status = NVJPEG_STATUS_SUCCESS;
  if (decoder->batch_size != count)
    status =
        nvjpeg.nvjpegDecodeBatchedInitialize(decoder->handle, decoder->state, count, 1, NVJPEG_OUTPUT_RGBI);
  if (!status)
    status = nvjpeg.nvjpegDecodeBatched(decoder->handle, decoder->state, contents, sizes, targets,
                                        decoder->stream);
  decoder->batch_size = status ? 0 : count;
  if (status) log_message(KILN_LOG_DEBUG, "nvJPEG refused a batch of %d files (status %d)", count, status);
  return !status;
}

static void fill(void *state) {
  const Batch *batch = state;
  GpuDecoder *decoder = batch->decoder;
  start_once(decoder);
  if (decoder->choice == KILN_DECODER_AUTO && !decoder->hardware && batch->count < MIN_HYBRID_BATCH) return;
  GpuJpeg **taken = NEW(batch->scratch, GpuJpeg *, batch->count);
  int count = 0;
  for (int i = 0; decoder->started && i < batch->count; i++)
    if (takes(decoder, batch->jpegs[i].content)) taken[count++] = &batch->jpegs[i];
  if (!count) return;

  span_begin(&decoder->decoding, "nvJPEG", decoder->stream);
  const bool decoded = queue_decoding(batch, taken, count);
  span_end(&decoder->decoding, decoder->stream);
  if (decoded) {
    Entry *entries = NEW(batch->scratch, Entry, count);
    for (int i = 0; i < count; i++) {
      entries[i] = taken[i]->entry;
      taken[i]->done = true;
    }
    span_begin(&decoder->preprocessing, "preprocess", decoder->stream);
    queue_preprocess(decoder->device, entries, count, batch->preprocessing, batch->tensor, decoder->stream);
    span_end(&decoder->preprocessing, decoder->stream);
    batch->times->decoded_on_gpu += (size_t)count;
  }
  batch->times->upload += span_wait(&decoder->preprocessing);
  batch->times->decode += span_wait(&decoder->decoding);
}

void gpu_decoder_fill(GpuDecoder *decoder, GpuJpeg *jpegs, int count, const kiln_preprocessing *preprocessing,
                      const kiln_image_tensor *tensor, kiln_stage_times *times) {
  Batch batch = {decoder, arena_create(NULL), jpegs, count, preprocessing, tensor, times};
  Attempt attempt;
  TRY(attempt) {
    device_call(decoder->device, &decoder->lock, fill, &batch);
  }
  arena_destroy(batch.scratch);
  rethrow(&attempt);
}

#else /* built without nvJPEG's header */

bool gpu_decoder_wanted(const ImageDevice *device, kiln_decoder choice, const kiln_image_file *files,
                        size_t file_count, int threads) {
  (void)device, (void)files, (void)file_count, (void)threads;
  if (choice > KILN_DECODER_CPU) fail(KILN_UNSUPPORTED, "this library was built without nvJPEG");
  return false;
}

GpuDecoder *gpu_decoder_create(Arena *arena, const ImageDevice *device, kiln_decoder choice) {
  (void)arena, (void)device, (void)choice;
  return NULL;
}

bool gpu_decoder_is_hardware(GpuDecoder *decoder) { return (void)decoder, false; }

void gpu_decoder_fill(GpuDecoder *decoder, GpuJpeg *jpegs, int count, const kiln_preprocessing *preprocessing,
                      const kiln_image_tensor *tensor, kiln_stage_times *times) {
  (void)decoder, (void)jpegs, (void)count, (void)preprocessing, (void)tensor, (void)times;
}

#endif
