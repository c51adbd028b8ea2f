/* A session's stream, on which ONNX Runtime orders its copies, and which it waits for unless told not to. */
#include "card.h"

typedef struct Queue {
  const kiln_engine *device;
  void *handle;
} Queue;

typedef struct Stream {
  OrtSyncStreamImpl base;
  Queue queue;
} Stream;

/* It stands for all that is on the stream when it is waited for, which includes what it was meant to mark. */
typedef struct Notification {
  OrtSyncNotificationImpl base;
  Queue queue;
} Notification;

static OrtStatus *finish(Queue queue) {
  return from_kiln(kiln_stream_synchronize(queue.device, queue.handle));
}

static void release_notification(OrtSyncNotificationImpl *self) { free(self); }
static OrtStatus *activate(OrtSyncNotificationImpl *self) { return NULL; }
static OrtStatus *wait_on_host(OrtSyncNotificationImpl *self) {
  return finish(((Notification *)self)->queue);
}

static OrtStatus *wait_on_device(OrtSyncNotificationImpl *self, OrtSyncStream *consumer) {
  const Queue queue = ((Notification *)self)->queue;
  if (!consumer) return finish(queue); /* the copy for a node on the CPU has no stream */
  return from_kiln(kiln_stream_wait(queue.device, ort->SyncStream_GetHandle(consumer), queue.handle));
}

static OrtStatus *create_notification(OrtSyncStreamImpl *self, OrtSyncNotificationImpl **notification) {
  const Notification made = {{.ort_version_supported = ORT_API_VERSION,
                              .Release = release_notification,
                              .Activate = activate,
                              .WaitOnDevice = wait_on_device,
                              .WaitOnHost = wait_on_host},
                             ((Stream *)self)->queue};
  return heap_copy(&made, sizeof made, notification);
}

static void release_stream(OrtSyncStreamImpl *self) { free(self); }
static void *get_handle(OrtSyncStreamImpl *self) { return ((Stream *)self)->queue.handle; }
static OrtStatus *flush(OrtSyncStreamImpl *self) { return finish(((Stream *)self)->queue); }
static OrtStatus *end_run(OrtSyncStreamImpl *self) { return NULL; }

OrtStatus *stream_create(Card *card, void *handle, OrtSyncStreamImpl **stream) {
  const Stream made = {{.ort_version_supported = ORT_API_VERSION,
                        .Release = release_stream,
                        .GetHandle = get_handle,
                        .CreateNotification = create_notification,
                        .Flush = flush,
                        .OnSessionRunEnd = end_run},
                       {card->engine, handle}};
  return heap_copy(&made, sizeof made, stream);
}
