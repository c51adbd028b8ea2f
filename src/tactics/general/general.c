/* The table of general families, and what they share. */
#include "tactics/general/general.h"

#include <math.h>

const Family *const general_families[] = {
    &elementwise_family, &product_family, &reduce_family,   &scan_family,
    &scatter_family,     &sort_family,    &suppress_family, NULL};

double estimate_seconds(const Site *site, int launches, double efficiency) {
  const Work work = site_work(site, 1);
  const double floor = fmax((double)dim_optimum(work.flops) / site->device->fp32_flops,
                            (double)dim_optimum(work.bytes) / site->device->bytes_per_second);
  return launches * LAUNCH_SECONDS + floor / efficiency;
}

bool result_is_comparable(const Value *result) {
  const kiln_type type = result->type;
  return type == KILN_FLOAT32 || type == KILN_FLOAT16 || type == KILN_BFLOAT16 || type_is_byte(type);
}

void offer(const Site *site, Tactics *tactics, const char *name, double seconds, const void *choice,
           size_t bytes) {
  if (tactics->count && !result_is_comparable(site_result(site))) return;
  PUSH(site->arena, *tactics,
       (Tactic){.unit_count = 1,
                .name = name,
                .estimate = seconds,
                .choice = arena_copy(site->arena, choice, bytes)});
}

Kernel kernel_create(const Site *site, Recipe *recipe, const char *file, Dim blocks, int threads) {
  Launch *launch = recipe_launch(recipe, file);
  launch->step.grid[0] = blocks;
  launch->step.threads = threads;
  launch_define(launch, "THREADS", "%d", threads);
  return (Kernel){.launch = launch,
                  .formula = formula_create(launch, site, 1),
                  .dims = site_result(site)->graph->dims,
                  .parameters = {.arena = recipe->arena}};
}

Dim kernel_parameter(Kernel *kernel, const char *name, Dim extent) {
  text_format(&kernel->parameters, ", %s %s", integer_type(extent), name);
  return dim_index(kernel->dims, name, dim_settle(extent));
}

void kernel_function(Kernel *kernel, const char *result, const char *name, const char *more) {
  text_format(&kernel->launch->code, "FN %s %s(const Params &p%s%s%s) {\n%s}\n", result, name,
              text_string(&kernel->parameters), *more ? ", " : "", more, formula_take(kernel->formula));
  kernel->parameters = (Text){.arena = kernel->parameters.arena};
  formula_unguard(kernel->formula, dim_of(1));
}

void kernel_return(Kernel *kernel, kiln_type type, const char *name, const char *text) {
  formula_line(kernel->formula, "return %s;", text);
  kernel_function(kernel, device_type(type_computed_in(type)), name, "");
}

Kernel kernel_begin_body(const Site *site, Recipe *recipe, Dim blocks, int threads) {
  Kernel kernel = kernel_create(site, recipe, "general/body.cu", blocks, threads);
  launch_steadily(kernel.launch, blocks);
  kernel.block = kernel_parameter(&kernel, "block", blocks);
  kernel.thread = kernel_parameter(&kernel, "thread", dim_of(threads));
  kernel_scope(&kernel, "#include \"general/combine.cuh\"\nFN void body(const Params &p%s) {",
               kernel.parameters.chars);
  /* A small launch is all latency, and its constants can load while the kernel before it runs. */
  if (dim_optimum(blocks) * threads < busy_threads(site) && threads <= 256)
    formula_wait_late(kernel.formula);
  else
    formula_line(kernel.formula, "wait_for_inputs();");
  return kernel;
}

void kernel_scope(Kernel *kernel, const char *format, ...) {
  Text *code = &kernel->launch->code;
  const Reads reads = formula_reads(kernel->formula);
  int64_t bytes = 0;
  EACH(read, reads) bytes += size_of(read->type);
  kernel->held_bytes = (int)max_of(kernel->held_bytes, bytes);
  text_format(code, "%s", formula_take(kernel->formula));
  va_list arguments;
  va_start(arguments, format);
  text_format_list(code, format, arguments);
  va_end(arguments);
  text_format(code, "\n");
}

void kernel_end_body(Kernel *kernel) {
  kernel_scope(kernel, "}");
  /* A thread gets 128 registers, or twice that if its loads would crowd them. Only light ones can have fewer.
   */
  const int resident_threads = kernel->resident_threads && kernel->held_bytes <= 160
                                   ? kernel->resident_threads
                               : kernel->held_bytes > 320 ? 256
                                                          : 512;
  launch_define(kernel->launch, "BLOCKS", "%d",
                (int)max_of(resident_threads / kernel->launch->step.threads, 1));
}

Dim kernel_guard_item(Kernel *kernel, Dim item, Dim count) {
  formula_guard(kernel->formula, dim_less(item, count));
  return formula_index(kernel->formula, item, count);
}

const char *combiner_struct(Combiner combiner) {
  static const char *const names[] = {
      [COMBINE_SUM] = "Sum",        [COMBINE_PRODUCT] = "Product", [COMBINE_MAX] = "Max",
      [COMBINE_MIN] = "Min",        [COMBINE_ARGMAX] = "ArgMax",   [COMBINE_ARGMIN] = "ArgMin",
      [COMBINE_REPLACE] = "Replace"};
  return names[combiner];
}
