#include "builder/rehearsal.h"

#include "base/log.h"
#include "builder/assembler.h"
#include "builder/branches.h"
#include "builder/progress.h"
#include "builder/rig.h"
#include "builder/turn.h"

#include <math.h>
#include <string.h>

enum { ROUNDS = 4, MOST_REPEATS = 10, MOST_RIVALS = 4 };
/* Two CUDA graphs of more would break the build's limit on memory. */
enum { MOST_UNITS = 4096 };
/* A rival's regret as a share of its time; the gain that is more than noise, as a share of the network's. */
static const double CLOSE = 0.2, CLEAR_GAIN = 0.001, SECONDS_PER_ROUND = 1.5e-3;

typedef struct Rehearsal {
  Search *search;
  const Graph *graph;
  Region *region;
  Arena *arena;
  Rig *rig;      /* from the first run on the card */
  Table uploads; /* constants and the model's own tensors */
  CUdeviceptr scratch;
  int64_t scratch_bytes;
} Rehearsal;

/* The network as chosen at one time. */
typedef struct Cast {
  Assembler assembler;
  Hash key;
  double guess;
} Cast;

static Cast cast_now(Rehearsal *rehearsal, Arena *arena) {
  Region *region = rehearsal->region;
  Cast cast = {.assembler = assembler_for(arena, rehearsal->graph, NEW(arena, Plan, 1))};
  region_choose(rehearsal->search, region);
  for (const Place *place = region->places; place < region->places + region->count; place++) {
    if (!place->chosen) continue;
    cast.key = hash_bytes(cast.key, &place->chosen->key, sizeof(Hash));
    cast.guess += place->chosen->tactic.estimate;
  }
  assemble_schedule(&cast.assembler, region, &(Bucket){0});
  EACH(step, cast.assembler.plan->schedules.items->steps) {
    cast.key = hash_integer(cast.key, step->kernel);
    EACH(earlier, step->after) cast.key = hash_integer(cast.key, *earlier);
  }
  return cast;
}

static CUdeviceptr address_of(Rehearsal *rehearsal, const Plan *plan, const Buffer *buffer) {
  if (buffer->kind == BUFFER_SCRATCH) return rehearsal->scratch + (CUdeviceptr)buffer->offset;
  const Graph *graph = rehearsal->graph;
  const bool is_input = buffer->kind == BUFFER_TENSOR && buffer->index < graph->inputs.count;
  const Bytes identity = buffer->kind == BUFFER_CONSTANT ? plan->constants.items[buffer->index]
                                                         : (Bytes){NULL, (size_t)buffer->index};
  CUdeviceptr **address = (CUdeviceptr **)table_slot(&rehearsal->uploads, &identity, sizeof identity);
  if (!*address) {
    *address = NEW(rehearsal->uploads.arena, CUdeviceptr, 1);
    **address =
        identity.data ? rig_upload(rehearsal->rig, identity) : rig_take(rehearsal->rig, buffer->bytes);
    if (is_input)
      rig_fill(rehearsal->rig, **address,
               &(Noise){graph->inputs.items[buffer->index].value->type, .bytes = buffer->bytes});
  }
  return **address;
}

static Runs load(Rehearsal *rehearsal, const Cast *cast) {
  Kernels *kernels = rehearsal->search->kernels;
  const bool is_first = !rehearsal->rig;
  if (is_first) rehearsal->rig = rig_create(rehearsal->arena, kernels, rehearsal->graph->dims);
  kernels_compile(kernels);
  if (is_first) turn_take(rehearsal->arena, kernels->gpu, kernels->options);
  const Assembler *assembler = &cast->assembler;
  const Schedule *schedule = assembler->plan->schedules.items;
  CUfunction *functions = NEW(assembler->arena, CUfunction, assembler->kernels.count);
  CUdeviceptr *addresses = NEW(assembler->arena, CUdeviceptr, schedule->buffers.count);
  for (int i = 0; i < assembler->kernels.count; i++)
    functions[i] = kernels_function(kernels, assembler->kernels.items[i]);
  if (schedule->scratch_bytes > rehearsal->scratch_bytes) {
    rehearsal->scratch_bytes = schedule->scratch_bytes + schedule->scratch_bytes / 4;
    rehearsal->scratch = rig_take(rehearsal->rig, rehearsal->scratch_bytes);
  }
  for (int i = 0; i < schedule->buffers.count; i++)
    addresses[i] = address_of(rehearsal, assembler->plan, &schedule->buffers.items[i]);
  const Runs runs = rig_prepare(rehearsal->rig, assembler->arena, &schedule->steps, functions, addresses);
  rig_launch(rehearsal->rig, &runs);
  return runs;
}

/* The two take turns, since clocks drift, and the rival has to win every round. */
static bool wins_on_the_card(Rehearsal *rehearsal, const Cast *rival, const Cast *holder) {
  const Runs theirs = load(rehearsal, holder), ours = load(rehearsal, rival);
  const int repeats = (int)fmin(fmax(SECONDS_PER_ROUND / holder->guess, 1), MOST_REPEATS);
  for (int round = 0; round < ROUNDS; round++) {
    const double first = rig_seconds(rehearsal->rig, round % 2 ? &ours : &theirs, repeats);
    const double second = rig_seconds(rehearsal->rig, round % 2 ? &theirs : &ours, repeats);
    if ((round % 2 ? first / second : second / first) > 1 - CLEAR_GAIN) return false;
  }
  return true;
}

static bool wins(Rehearsal *rehearsal, const Cast *rival, const Cast *holder) {
  Cache *cache = rehearsal->search->kernels->cache;
  const Hash key = hash_bytes(holder->key, &rival->key, sizeof(Hash));
  const Bytes known = cache_get(cache, rival->assembler.arena, key);
  if (known.size == 1) return *(const char *)known.data;
  const bool won = wins_on_the_card(rehearsal, rival, holder);
  cache_put(cache, key, (Bytes){&won, 1});
  return won;
}

/* Layers of the same sizes change together. */
static void set_seconds(Region *region, Hash key, double seconds) {
  for (Place *place = region->places; place < region->places + region->count; place++)
    EACH(candidate, place->candidates)
      if (memcmp(&(*candidate)->key, &key, sizeof key) == 0) (*candidate)->seconds = seconds;
}

static void challenge(Rehearsal *rehearsal, const Place *place, const Candidate *rival) {
  Arena *arena = arena_create(rehearsal->arena);
  const double measured = rival->seconds;
  const Cast before = cast_now(rehearsal, arena);
  set_seconds(rehearsal->region, rival->key, (measured - rival->regret) * 0.999);
  const Cast after = cast_now(rehearsal, arena);
  if (wins(rehearsal, &after, &before))
    log_message(KILN_LOG_DEBUG, "in the network, %s %s is better for %s", rival->tactic.family->name,
                rival->tactic.name, candidate_nodes(arena, place, rival));
  else
    set_seconds(rehearsal->region, rival->key, measured);
  arena_destroy(arena);
  region_weigh(rehearsal->region);
}

/* The untried candidate of a place that is closest to being chosen, if one is close. */
static const Candidate *next_rival(const Place *place, Table *tried) {
  const Candidate *best = NULL;
  EACH(at, place->candidates) {
    const Candidate *candidate = *at;
    const double share = candidate->regret / candidate->seconds;
    if (share > 1e-6 && share <= CLOSE && !table_find(tried, &candidate->key, sizeof(Hash)) &&
        (!best || candidate->regret < best->regret))
      best = candidate;
  }
  if (best) *table_slot(tried, &best->key, sizeof(Hash)) = (void *)best;
  return best;
}

static void challenge_choices(Rehearsal *rehearsal) {
  Region *region = rehearsal->region;
  const kiln_build_options *options = rehearsal->search->options;
  Table tried = {.arena = rehearsal->arena};
  region_weigh(region);
  for (int i = 0; i < region->count; i++) {
    report_progress(options, "rehearsing", i, region->count);
    const Candidate *rival;
    for (int count = 0; count < MOST_RIVALS && (rival = next_rival(&region->places[i], &tried)); count++)
      challenge(rehearsal, &region->places[i], rival);
  }
  report_progress(options, "rehearsing", region->count, region->count);
}

/* Fewer lanes stay unless more are clearly faster. A network without branches is not timed. */
static void choose_lanes(Rehearsal *rehearsal) {
  Region *region = rehearsal->region;
  int best = region->lanes = 1;
  Cast holder = cast_now(rehearsal, arena_create(rehearsal->arena));
  for (region->lanes = 2; region->lanes <= MOST_LANES; region->lanes *= 2) {
    const Cast rival = cast_now(rehearsal, arena_create(rehearsal->arena));
    const bool won = memcmp(&rival.key, &holder.key, sizeof(Hash)) != 0 && wins(rehearsal, &rival, &holder);
    arena_destroy(won ? holder.assembler.arena : rival.assembler.arena);
    if (!won) continue;
    log_message(KILN_LOG_DEBUG, "the network is faster on up to %d lanes", region->lanes);
    best = region->lanes;
    holder = rival;
  }
  region->lanes = best;
  arena_destroy(holder.assembler.arena);
}

void rehearse(Search *search, const Graph *graph, Region *region) {
  if (region->count > MOST_UNITS) return;
  for (int i = 0; i < region->count; i++)
    if (!region->places[i].plain) return;
  Arena *arena = arena_create(search->arena);
  Rehearsal rehearsal = {search, graph, region, arena, .uploads = {.arena = arena}};
  choose_lanes(&rehearsal);
  if (search->options->search == KILN_SEARCH_EXHAUSTIVE) challenge_choices(&rehearsal);
  arena_destroy(arena);
}
