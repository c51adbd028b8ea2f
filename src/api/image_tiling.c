#include "api/image_tiling.h"

#include "base/integer.h"
#include "base/log.h"

enum { MAX_MULTIPLE = 256, OVERLAP_WITHOUT_REACH = 32 };

kiln_image_tensor tiling_output(const Tiling *tiling, const kiln_image_tensor *input,
                                const kiln_tensor *made) {
  kiln_image_tensor output = tiling->output;
  const int64_t *sides = made->dims + (output.channels_last ? 1 : 2);
  if (sides[0] != (int64_t)input->height * tiling->scale || sides[1] != (int64_t)input->width * tiling->scale)
    fail(KILN_UNSUPPORTED,
         "the model turns %d x %d pixels into %lld x %lld, which is no whole multiple of them", input->width,
         input->height, (long long)sides[1], (long long)sides[0]);
  output.data = (void *)made->data;
  output.height = (int)sides[0];
  output.width = (int)sides[1];
  return output;
}

typedef struct Probe {
  const Station *station;
  const Tiling *tiling;
  kiln_image_tensor input; /* a shape that works */
  bool across;
} Probe;

static bool takes(const Probe *probe, int size) {
  kiln_image_tensor input = probe->input;
  *(probe->across ? &input.width : &input.height) = size;
  Attempt attempt;
  TRY(attempt) {
    const kiln_tensor made = station_set_shape(probe->station, &input);
    tiling_output(probe->tiling, &input, &made);
  }
  return !attempt.status;
}

/* Three neighbouring multiples that all work cannot be a coincidence of a larger one. */
static bool takes_multiples(const Probe *probe, int multiple, int smallest, int largest) {
  const int top = largest / multiple * multiple;
  for (int size = top; size >= smallest && size > top - 3 * multiple; size -= multiple)
    if (!takes(probe, size)) return false;
  return top >= smallest;
}

static TileRule find_sizes(const Probe *probe, int smallest, int largest, int tile) {
  TileRule rule = {.multiple = 1};
  while (rule.multiple <= MAX_MULTIPLE && !takes_multiples(probe, rule.multiple, smallest, largest))
    rule.multiple++;
  if (rule.multiple > MAX_MULTIPLE) {
    const int known = probe->across ? probe->input.width : probe->input.height;
    return (TileRule){.smallest = known, .largest = known, .multiple = 1};
  }
  largest = largest / rule.multiple * rule.multiple;
  rule.smallest = (int)round_up(smallest, rule.multiple);
  while (rule.smallest < largest && !takes(probe, rule.smallest)) rule.smallest += rule.multiple;
  rule.largest =
      tile ? (int)max_of(min_of(tile / rule.multiple * rule.multiple, largest), rule.smallest) : largest;
  return rule;
}

static void choose_overlap(TileRule *rule, const Signature *signature, int asked) {
  rule->period = rule->multiple;
  while (rule->period % signature->period != 0 && rule->period <= rule->largest)
    rule->period += rule->multiple;
  /* Strides as long as a tile, as in a model that pools everything, leave no phase to keep. */
  if (rule->period > rule->largest / 2) rule->period = rule->multiple;
  const int64_t wanted = asked >= 0              ? asked
                         : signature->reach >= 0 ? signature->reach
                                                 : OVERLAP_WITHOUT_REACH;
  rule->overlap =
      (int)min_of(round_up(min_of(wanted, rule->largest), rule->period), tile_widest_overlap(rule));
}

Tiling tiling_find(const Pipeline *pipeline, int tile, int overlap) {
  const Station *station = &pipeline->stations[0];
  const Signature *signature = &station->context->engine->signature;
  Tiling tiling = {.input = pipeline->optimum, .reach = signature->reach};
  tiling.input.count = pipeline->smallest.count;
  const kiln_tensor made = station_set_shape(station, &tiling.input);
  Attempt attempt;
  TRY(attempt) {
    tiling.output = image_tensor_describe(made.type, made.rank, made.dims);
    image_tensor_check(&tiling.output);
    tiling.scale = (int)max_of(tiling.output.width / tiling.input.width, 1);
    tiling_output(&tiling, &tiling.input, &made);
  }
  rethrow_within(&attempt, "the model is no upscaler: output \"%s\"", made.name);

  tiling.across = find_sizes(&(Probe){station, &tiling, tiling.input, true}, pipeline->smallest.width,
                             pipeline->largest.width, tile);
  tiling.down = find_sizes(&(Probe){station, &tiling, tiling.input, false}, pipeline->smallest.height,
                           pipeline->largest.height, tile);
  choose_overlap(&tiling.across, signature, overlap);
  choose_overlap(&tiling.down, signature, overlap);
  tiling.input.width = tiling.across.largest;
  tiling.input.height = tiling.down.largest;
  const int64_t chosen = min_of(tiling.across.overlap, tiling.down.overlap);
  tiling.seams_unmentioned = overlap >= 0 ? chosen < overlap : tiling.reach < 0 || chosen < tiling.reach;
  log_message(KILN_LOG_DEBUG,
              "scale %d; tiles of up to %d x %d, in multiples of %d; reach %lld, overlap %lld", tiling.scale,
              tiling.input.width, tiling.input.height, tiling.across.multiple, (long long)tiling.reach,
              (long long)chosen);
  return tiling;
}

void tiling_warn_of_seams(Tiling *tiling) {
  if (!atomic_exchange(&tiling->seams_unmentioned, false)) return;
  const int overlap = (int)min_of(tiling->across.overlap, tiling->down.overlap);
  if (tiling->reach < 0)
    log_message(KILN_LOG_WARNING,
                "tiles overlap by %d pixels, but the model's reach has no known bound, so seams may show",
                overlap);
  else
    log_message(KILN_LOG_WARNING,
                "tiles of this size overlap by only %d pixels, and the model may reach %lld; "
                "if seams show, use larger tiles",
                overlap, (long long)tiling->reach);
}
