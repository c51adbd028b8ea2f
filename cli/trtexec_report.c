/* trtexec's log lines and JSON files, in the forms that parsers of them expect. */
#include "report.h"
#include "trtexec.h"

#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

void trtexec_log(const char *format, ...) {
  char stamp[32];
  time_t now = time(NULL);
  strftime(stamp, sizeof stamp, "%m/%d/%Y-%H:%M:%S", localtime(&now));
  printf("[%s] [I] ", stamp);
  va_list arguments;
  va_start(arguments, format);
  vprintf(format, arguments);
  va_end(arguments);
  putchar('\n');
}

/* Takes the reference. */
static void export_json(const char *path, json_t *value) {
  char *text = defer(free, json_dumps(value, JSON_INDENT(1) | JSON_REAL_PRECISION(9)));
  json_decref(value);
  if (!text) die("out of memory");
  write_file(path, text, strlen(text), "\n", 1);
}

void trtexec_report_layers(const Trtexec *call, const kiln_engine *engine) {
  if (!call->dump_layers && !call->export_layers) return;
  json_t *description = engine_description(engine), *bucket, *step;
  if (call->dump_layers) {
    trtexec_log("Layer Information:");
    print_description(description);
  }
  if (!call->export_layers) return;
  json_t *layers = json_array(), *bindings = json_array();
  size_t b, s;
  json_array_foreach(json_object_get(description, "buckets"), b, bucket)
    json_array_foreach(json_object_get(bucket, "steps"), s, step)
      json_array_append_new(layers,
                            json_pack("{ss ss ss sO*}", "Name", member_text(step, "nodes"), "LayerType",
                                      member_text(step, "kind"), "TacticName", member_text(step, "tactic"),
                                      "Ranges", json_object_get(bucket, "ranges")));
  Signature signature = engine_signature(engine);
  for (int i = 0; i < signature.input_count + signature.output_count; i++)
    json_array_append_new(bindings, json_text(signature.inputs[i].name));
  export_json(call->export_layers, json_pack("{so so}", "Layers", layers, "Bindings", bindings));
}

static void log_times(const Trtexec *call, const char *title, Samples times) {
  Words percents = split(call->percentiles, ",");
  const char *rest = "";
  for (int i = 0; i < percents.count; i++) {
    double percent = strtod(percents.items[i], NULL);
    rest = format_text("%s, percentile(%g%%) = %.6f ms", rest, percent, samples_percentile(times, percent));
  }
  trtexec_log("%s: min = %.6f ms, max = %.6f ms, mean = %.6f ms, median = %.6f ms%s", title,
              samples_percentile(times, 0), samples_percentile(times, 100), samples_mean(times),
              samples_percentile(times, 50), rest);
}

static json_t *query_json(Query query) {
  double computing = query.start + query.upload, downloading = computing + query.compute;
  double end = downloading + query.download;
  return json_pack("{sf sf sf sf sf sf sf sf sf sf}", "startH2dMs", query.start, "endH2dMs", computing,
                   "startComputeMs", computing, "endComputeMs", downloading, "startD2hMs", downloading,
                   "endD2hMs", end, "h2dMs", query.upload, "computeMs", query.compute, "d2hMs",
                   query.download, "latencyMs", end - query.start);
}

void trtexec_report_times(const Trtexec *call, Trace trace) {
  int count = trace.count;
  double *upload = NEW(double, count), *compute = NEW(double, count), *download = NEW(double, count);
  double *latency = NEW(double, count), computing = 0;
  for (int i = 0; i < count; i++) {
    upload[i] = trace.queries[i].upload;
    computing += compute[i] = trace.queries[i].compute;
    download[i] = trace.queries[i].download;
    latency[i] = upload[i] + compute[i] + download[i];
  }
  trtexec_log("Timing trace has %d queries over %.6f s", count, trace.seconds);
  trtexec_log("=== Performance summary ===");
  trtexec_log("Throughput: %.4f qps", count / trace.seconds);
  log_times(call, "Latency", samples_of(latency, count));
  log_times(call, "Enqueue Time", trace.enqueue);
  log_times(call, "H2D Latency", samples_of(upload, count));
  log_times(call, "GPU Compute Time", samples_of(compute, count));
  log_times(call, "D2H Latency", samples_of(download, count));
  trtexec_log("Total Host Walltime: %.6f s", trace.seconds);
  trtexec_log("Total GPU Compute Time: %.6f s", 1e-3 * computing);

  if (!call->export_times) return;
  json_t *queries = json_array();
  for (int i = 0; i < count; i++) json_array_append_new(queries, query_json(trace.queries[i]));
  export_json(call->export_times, queries);
}

/* JSON has no NaN or infinity, so they become null. */
static json_t *element_json(const kiln_tensor *tensor, size_t index) {
  const char *element = (const char *)tensor->data + index * kiln_type_size(tensor->type);
  if (type_precision(tensor->type) == 0) {
    int64_t integer;
    check(kiln_convert(&integer, KILN_INT64, element, tensor->type, 1));
    if (integer >= 0 || tensor->type != KILN_UINT64) return json_integer(integer);
  }
  double number;
  check(kiln_convert(&number, KILN_FLOAT64, element, tensor->type, 1));
  return isfinite(number) ? json_real(number) : json_null();
}

static json_t *output_json(const kiln_tensor *output) {
  json_t *values = json_array();
  for (size_t i = 0; i < tensor_count(output); i++) json_array_append_new(values, element_json(output, i));
  return json_pack("{so ss so}", "name", json_text(output->name), "dimensions",
                   shape_text(output->rank, output->dims), "values", values);
}

static void log_output(const kiln_tensor *output) {
  size_t count = tensor_count(output);
  double *values = NEW(double, count);
  check(kiln_convert(values, KILN_FLOAT64, output->data, output->type, count));
  trtexec_log("%s: (%s)", safe(output->name), shape_text(output->rank, output->dims));
  int digits = type_precision(output->type) ? 6 : 17;
  for (size_t i = 0; i < count; i++) printf("%s%.*g", i ? " " : "", digits, values[i]);
  putchar('\n');
}

void trtexec_report_outputs(const Trtexec *call, Tensors outputs) {
  if (call->dump_output) {
    trtexec_log("Output Tensors:");
    for (int i = 0; i < outputs.count; i++) log_output(&outputs.items[i]);
  }
  if (!call->export_output) return;
  json_t *list = json_array();
  for (int i = 0; i < outputs.count; i++) json_array_append_new(list, output_json(&outputs.items[i]));
  export_json(call->export_output, list);
}

void trtexec_report_profile(const Trtexec *call, json_t *profile) {
  if (call->dump_profile) {
    trtexec_log("=== Profile ===");
    print_profile(profile);
  }
  if (!call->export_profile) return;
  json_t *rows = json_pack("[{si}]", "count", 1), *step;
  double total = profile_total(profile);
  size_t index;
  json_array_foreach(json_object_get(profile, "steps"), index, step) {
    double ms = member_number(step, "ms");
    json_array_append_new(rows, json_pack("{ss sf sf sf sf}", "name", member_text(step, "nodes"), "timeMs",
                                          ms, "averageMs", ms, "medianMs", ms, "percentage",
                                          total > 0 ? 100 * ms / total : 0));
  }
  export_json(call->export_profile, rows);
}
