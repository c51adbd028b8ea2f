/* The list of GPUs, and copies to and from them. */
#include "card.h"

#include <stdio.h>

enum { MOST_CARDS = 8 }; /* ONNX Runtime takes no more devices from one provider */
static Card all_cards[MOST_CARDS];
static int card_count;

OrtStatus *cards_find(Card **cards, int *count) {
  CHECK(from_kiln(kiln_gpu_count(count)));
  for (; card_count < *count && card_count < MOST_CARDS; card_count++) {
    Card *card = &all_cards[card_count];
    *card = (Card){.ordinal = card_count, .lock = PTHREAD_MUTEX_INITIALIZER};
    snprintf(card->name, sizeof card->name, "cuda:%d", card_count);
    CHECK(ort->CreateMemoryInfo_V2("Cuda", OrtMemoryInfoDeviceType_GPU, NVIDIA, card_count,
                                   OrtDeviceMemoryType_DEFAULT, 0, OrtDeviceAllocator, &card->memory));
  }
  *cards = all_cards;
  *count = card_count;
  return NULL;
}

Card *card_of(const OrtMemoryDevice *device) {
  const uint32_t ordinal = ort_ep->MemoryDevice_GetDeviceId(device);
  const bool ours = ort_ep->MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_GPU &&
                    ort_ep->MemoryDevice_GetVendorId(device) == NVIDIA && ordinal < (uint32_t)card_count;
  return ours ? &all_cards[ordinal] : NULL;
}

/* The least that ONNX allows: a graph that returns its input, a tensor of no elements. */
static const char empty_model[] = "\x3a\x16"                 /* graph */
                                  "\x5a\x0f\x0a\x01x"        /* input "x" */
                                  "\x12\x0a\x0a\x08\x08\x01" /* of float32 */
                                  "\x12\x04\x0a\x02\x08\x00" /* and shape [0] */
                                  "\x62\x03\x0a\x01x";       /* output "x" */

OrtStatus *card_open(Card *card) {
  kiln_build_options options = kiln_build_defaults();
  options.device = card->name;
  options.search = KILN_SEARCH_HEURISTIC;
  options.no_cache = true;
  pthread_mutex_lock(&card->lock);
  const kiln_status status =
      card->engine ? KILN_OK
                   : kiln_build_from_memory(empty_model, sizeof empty_model - 1, &options, &card->engine);
  pthread_mutex_unlock(&card->lock);
  return from_kiln(status);
}

static bool is_reachable(const OrtMemoryDevice *device) {
  return card_of(device) || ort_ep->MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_CPU;
}

static bool can_copy(const OrtDataTransferImpl *self, const OrtMemoryDevice *from,
                     const OrtMemoryDevice *to) {
  return (card_of(from) || card_of(to)) && is_reachable(from) && is_reachable(to);
}

static OrtStatus *copy_tensor(const OrtValue *from, OrtValue *to, OrtSyncStream *stream) {
  const void *source;
  void *target;
  size_t bytes;
  CHECK(ort->GetTensorData(from, &source));
  CHECK(ort->GetTensorMutableData(to, &target));
  CHECK(ort->GetTensorSizeInBytes(from, &bytes));
  Card *sender = card_of(ort_ep->Value_GetMemoryDevice(from));
  Card *card = sender ? sender : card_of(ort_ep->Value_GetMemoryDevice(to));
  CHECK(card_open(card));
  if (stream)
    return from_kiln(
        kiln_stream_copy(card->engine, ort->SyncStream_GetHandle(stream), target, source, bytes));
  /* Outside a run, an earlier one may still be using a session's memory. */
  void *queue = card_stream_of(card, sender ? source : target);
  CHECK(from_kiln(kiln_stream_copy(card->engine, queue, target, source, bytes)));
  return from_kiln(kiln_stream_synchronize(card->engine, queue));
}

static OrtStatus *copy_tensors(OrtDataTransferImpl *self, const OrtValue **from, OrtValue **to,
                               OrtSyncStream **streams, size_t count) {
  for (size_t i = 0; i < count; i++) CHECK(copy_tensor(from[i], to[i], streams ? streams[i] : NULL));
  return NULL;
}

static void keep_transfer(OrtDataTransferImpl *self) {}

OrtDataTransferImpl card_transfer = {.ort_version_supported = ORT_API_VERSION,
                                     .Release = keep_transfer,
                                     .CanCopy = can_copy,
                                     .CopyTensors = copy_tensors};
