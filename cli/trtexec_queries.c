/* Times single inferences with their transfers, on a thread for each stream. */
#include "trtexec.h"

#include <limits.h>
#include <math.h>
#include <pthread.h>
#include <stdlib.h>

enum { MOST_STREAMS = 64, ENQUEUE_SAMPLES = 5 };

typedef struct Stream {
  const Trtexec *call;
  kiln_context *context;
  Tensors inputs, outputs; /* on the host */
  const DeviceBuffer *buffers;
  double origin; /* when the warm-up ends */
  Query *queries;
  int count;
  char error[1024];
} Stream;

static kiln_status transfer(const Stream *stream, bool upload, double *milliseconds) {
  if (stream->call->no_transfers) return KILN_OK;
  Tensors host = upload ? stream->inputs : stream->outputs;
  const DeviceBuffer *device = stream->buffers + (upload ? 0 : stream->inputs.count);
  double start = seconds_now();
  kiln_status status = KILN_OK;
  for (int i = 0; i < host.count && !status; i++) {
    void *data = (void *)host.items[i].data, *memory = device[i].memory;
    status = kiln_device_copy(device[i].engine, upload ? memory : data, upload ? data : memory,
                              tensor_bytes(&host.items[i]));
  }
  *milliseconds = 1e3 * (seconds_now() - start);
  return status;
}

static bool record(Stream *stream, Query query) {
  if ((stream->count & (stream->count - 1)) == 0) {
    Query *grown = realloc(stream->queries, sizeof(Query) * (2 * (size_t)stream->count + 1));
    if (!grown) return false;
    stream->queries = grown;
  }
  stream->queries[stream->count++] = query;
  return true;
}

static void *run_stream(void *argument) {
  Stream *stream = argument;
  const Trtexec *call = stream->call;
  const char *error = NULL;
  while (!error && stream->count < INT_MAX / MOST_STREAMS) {
    Query query = {.start = 1e3 * (seconds_now() - stream->origin)};
    if (stream->count > 0 && stream->count >= call->iterations && query.start >= 1e3 * call->seconds) break;
    if (transfer(stream, true, &query.upload) || kiln_context_time(stream->context, 1, &query.compute) ||
        transfer(stream, false, &query.download))
      error = kiln_last_error();
    else if (query.start >= 0 && !record(stream, query))
      error = "out of memory";
  }
  if (error) snprintf(stream->error, sizeof stream->error, "%s", error);
  return NULL;
}

static Stream open_stream(const Trtexec *call, const kiln_engine *engine, Tensors given) {
  Stream stream = {.call = call, .context = context_open(engine)};
  stream.inputs = context_take_inputs(engine, stream.context, given);
  stream.outputs = context_run(engine, stream.context, stream.inputs);
  stream.buffers = context_bind_device(engine, stream.context, stream.inputs);
  return stream;
}

/* The host's share of an inference cannot be seen inside kiln_context_time, so it is measured apart. */
static Samples time_enqueue(const Stream *stream) {
  const DeviceBuffer *output = &stream->buffers[stream->inputs.count];
  double times[ENQUEUE_SAMPLES + 1];
  for (int i = 0; i < COUNT_OF(times); i++) {
    double start = seconds_now();
    check(kiln_context_enqueue(stream->context, NULL));
    times[i] = 1e3 * (seconds_now() - start);
    char byte;
    check(kiln_device_copy(output->engine, &byte, output->memory, output->bytes > 0)); /* waits */
  }
  return samples_of(times + 1, ENQUEUE_SAMPLES);
}

Trace trtexec_run_queries(const Trtexec *call, const kiln_engine *engine, Tensors inputs) {
  int count = call->streams;
  if (count > MOST_STREAMS) wrong_call("at most %d streams can run at once", MOST_STREAMS);
  Stream *streams = NEW(Stream, count);
  for (int i = 0; i < count; i++) streams[i] = open_stream(call, engine, inputs);
  Trace trace = {.context = streams[0].context, .enqueue = time_enqueue(&streams[0])};

  pthread_t threads[MOST_STREAMS];
  double origin = seconds_now() + 1e-3 * call->warm_up_ms;
  int started = 0;
  for (; started < count; started++) {
    streams[started].origin = origin;
    if (pthread_create(&threads[started], NULL, run_stream, &streams[started])) break;
  }
  for (int i = 0; i < started; i++) pthread_join(threads[i], NULL);
  double end = seconds_now();
  if (started < count) die("cannot start a thread for each of %d streams", count);

  int total = 0;
  for (int i = 0; i < count; i++) {
    defer(free, streams[i].queries);
    total += streams[i].count;
  }
  trace.queries = NEW(Query, total);
  for (int i = 0; i < count; i++) {
    if (*streams[i].error) die("%s", streams[i].error);
    for (int q = 0; q < streams[i].count; q++) trace.queries[trace.count++] = streams[i].queries[q];
    trace.seconds = fmax(trace.seconds, end - origin - 1e-3 * streams[i].queries[0].start);
  }
  return trace;
}
