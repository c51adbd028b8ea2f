#include "builder/candidates.h"

#include "builder/spread.h"
#include "ir/layout.h"

#include <fnmatch.h>
#include <math.h>
#include <stdlib.h>

/* How many tactics of one length a timed search tries. */
enum { SHORTLIST = 7 };
enum { USUAL_WORKSPACE = 1 << 30 };

static Hash hash_dim(Hash so_far, Dim dim) { return hash_integer(so_far, dim_optimum(dim)); }

static Hash hash_step(Hash key, const Step *step) {
  for (int axis = 0; axis < 3; axis++) key = hash_dim(key, step->grid[axis]);
  EACH(argument, step->arguments) {
    key = hash_dim(hash_integer(hash_integer(key, argument->position), argument->address.buffer),
                   argument->number);
    if (!argument->map) continue;
    for (int axis = 0; axis < argument->map->rank; axis++)
      key = hash_dim(hash_dim(key, argument->map->sizes[axis]), argument->map->strides[axis]);
  }
  return key;
}

/* Proposing and generating source take many times the memory of what is kept. */
static Site passing_site(const Site *site) {
  Site passing = *site;
  passing.arena = arena_create(site->arena);
  return passing;
}

/* Layers of the same sizes share one measurement, so most of their candidates are never run. A library's are
 * slow to propose again. */
static bool is_worth_keeping(Search *search, const Candidate *candidate) {
  if (!search->timed || candidate->tactic.unforeseeable) return true;
  void **first = table_slot(&search->keys, &candidate->key, sizeof candidate->key);
  if (*first) return false;
  *first = (void *)candidate;
  return true;
}

static void write_out(Search *search, const Site *site, const Tactic *tactic, Candidate *candidate,
                      bool needed) {
  const DeviceInfo *device = site->device;
  const Site passing = passing_site(site);
  Recipe recipe = {.arena = passing.arena, .pantry = search->pantry, .restless = search->restless};
  tactic->family->emit(&passing, tactic, &recipe);
  Kernel **kernels = NEW(passing.arena, Kernel *, recipe.launches.count);
  Hash key = hash_integer(hash_string((Hash){0}, device->name), device->multiprocessors);
  for (int i = 0; i < recipe.launches.count; i++) {
    Launch *launch = recipe.launches.items[i];
    key = hash_step(key, &launch->step);
    if (launch->step.kind == STEP_LIBRARY) continue;
    kernels[i] = kernels_find(search->kernels, launch_source(launch), launch_spread(launch, device));
    key = hash_bytes(key, &kernels[i]->key, sizeof(Hash));
  }
  candidate->key = key;
  candidate->workspace = 0;
  EACH(memory, recipe.memories) {
    /* No layer is refused for a bound that its data may never come near. */
    const bool follows_data = !candidate->proposal && dim_depends_on_data(memory->size);
    if (!memory->owner && !memory->packed && !follows_data) candidate->workspace += (size_t)memory->bytes;
  }
  if (needed || is_worth_keeping(search, candidate)) {
    candidate->recipe = (Recipe){.arena = search->arena, .pantry = search->pantry};
    recipe_keep(&candidate->recipe, &recipe);
    candidate->kernels = arena_copy(search->arena, kernels, (size_t)recipe.launches.count * sizeof(Kernel *));
  }
  arena_destroy(passing.arena);
}

static Candidate *new_candidate(Search *search, const Site *site, const Tactics *tactics,
                                const Tactic *tactic) {
  Candidate *candidate = NEW(search->arena, Candidate, 1);
  *candidate =
      (Candidate){.tactic = *tactic, .proposal = (int)(tactic - tactics->items), .seconds = tactic->estimate};
  candidate->tactic.name = arena_format(search->arena, "%s", tactic->name);
  candidate->tactic.choice = NULL;
  write_out(search, site, tactic, candidate, false);
  return candidate;
}

static void propose(const Family *const *families, const Site *site, Tactics *tactics) {
  for (; *families; families++) {
    const int first = tactics->count;
    (*families)->propose(site, tactics);
    for (int i = first; i < tactics->count; i++) tactics->items[i].family = *families;
  }
}

/* The first is the general tactic for the one unit. */
static Tactics own_tactics(const Search *search, const Site *site) {
  Tactics tactics = {0};
  propose(general_families, site, &tactics);
  ASSERT(tactics.count > 0);
  if (search->options->reference)
    tactics.count = 1;
  else if (search->options->tactic_sources & KILN_SOURCE_KILN)
    propose(fast_families, site, &tactics);
  return tactics;
}

Candidate *place_reference(Search *search, Place *place) {
  if (place->reference || !place->plain) return place->reference;
  const Site site = passing_site(&place->site);
  const Tactics tactics = own_tactics(search, &site);
  place->reference = new_candidate(search, &site, &tactics, tactics.items);
  arena_destroy(site.arena);
  return place->reference;
}

/* Ties keep the order of proposal, so that builds repeat. */
static int by_length_then_estimate(const void *left, const void *right) {
  const Tactic *a = *(const Tactic *const *)left, *b = *(const Tactic *const *)right;
  if (a->unit_count != b->unit_count) return a->unit_count - b->unit_count;
  if (a->estimate != b->estimate) return a->estimate < b->estimate ? -1 : 1;
  return a < b ? -1 : 1;
}

static bool passes_filter(const Search *search, const Tactic *tactic) {
  const char *pattern = search->options->tactic_filter;
  return !pattern ||
         fnmatch(pattern, arena_format(search->arena, "%s %s", tactic->family->name, tactic->name),
                 FNM_EXTMATCH) == 0;
}

/* How many times the best guess a tactic's may be. */
static double margin(const kiln_build_options *options) {
  return options->search == KILN_SEARCH_EXHAUSTIVE ? 1.6 : 1.3;
}

static bool tries_all_named(const kiln_build_options *options) {
  return options->search == KILN_SEARCH_EXHAUSTIVE && options->tactic_filter;
}

static bool makes_shortlist(const Search *search, const Tactic *tactic, int rank, double behind) {
  if (!search->timed) return false;
  if (tries_all_named(search->options)) return passes_filter(search, tactic);
  return behind <= margin(search->options) &&
         (rank < SHORTLIST || search->options->search == KILN_SEARCH_EXHAUSTIVE);
}

/* Without our fast kernels, the general ones run only what no library can. */
static bool yields_to_library(const Search *search, const Tactics *tactics) {
  if (search->options->tactic_sources & KILN_SOURCE_KILN) return false;
  EACH(tactic, *tactics)
    if (!tactic->family->general && tactic->unit_count == 1 && passes_filter(search, tactic)) return true;
  return false;
}

/* The first tactic is the last resort, so only a limit that was asked for keeps it out. */
static bool fits_workspace(const kiln_build_options *options, const Candidate *candidate) {
  if (options->workspace != SIZE_MAX) return candidate->workspace <= options->workspace;
  return !candidate->proposal || candidate->workspace <= USUAL_WORKSPACE;
}

static void list_candidates(Search *search, Place *place) {
  const Site passing = passing_site(&place->site), *site = &passing;
  Tactics tactics = own_tactics(search, site);
  if (site->libraries) propose(library_families, site, &tactics);
  place->plain = true;

  const Tactic **ranked = NEW(site->arena, const Tactic *, tactics.count), *best = NULL;
  for (int i = 0; i < tactics.count; i++) ranked[i] = &tactics.items[i];
  qsort(ranked, (size_t)tactics.count, sizeof(Tactic *), by_length_then_estimate);
  for (int i = 0, rank = 0; i < tactics.count; i++) {
    const Tactic *tactic = ranked[i];
    if (tactic->family->general ? yields_to_library(search, &tactics) : !passes_filter(search, tactic))
      continue;
    if (!best || best->unit_count != tactic->unit_count) rank = 0;
    const bool ranks = !search->timed || !tactic->unforeseeable;
    if (rank && ranks && !makes_shortlist(search, tactic, rank, tactic->estimate / best->estimate)) continue;
    Candidate *candidate = new_candidate(search, site, &tactics, tactic);
    if (tactic == tactics.items) place->reference = candidate;
    if (!fits_workspace(search->options, candidate)) continue;
    if (ranks && rank++ == 0) best = tactic;
    PUSH(search->arena, place->candidates, candidate);
  }
  arena_destroy(passing.arena);
  if (!place->candidates.count || place->candidates.items[0]->tactic.unit_count > 1)
    fail(KILN_INVALID_ARGUMENT, "%s needs more scratch memory than the workspace allows; raise --workspace",
         candidate_nodes(search->arena, place, place_reference(search, place)));
}

/* The least time from each place to the region's end. */
static double *times_to_end(const Region *region) {
  double *rest = NEW(region->places->site.arena, double, region->count + 1);
  for (int i = region->count - 1; i >= 0; i--) {
    const Place *place = &region->places[i];
    rest[i] = INFINITY;
    EACH(candidate, place->candidates)
      rest[i] = fmin(rest[i], (*candidate)->seconds + rest[i + (*candidate)->tactic.unit_count]);
    /* The reference serves where every candidate was wrong or dropped, but only if nothing else can. */
    if (isinf(rest[i])) rest[i] = (place->plain ? 1 : 0) + rest[i + 1];
  }
  return rest;
}

void region_weigh(Region *region) {
  if (!region->count) return;
  const double *rest = times_to_end(region);
  double *reach = NEW(region->places->site.arena, double, region->count + 1);
  for (int i = 1; i <= region->count; i++) reach[i] = INFINITY;
  for (int i = 0; i < region->count; i++) {
    if (!region->places[i].plain) reach[i + 1] = reach[i];
    EACH(at, region->places[i].candidates) {
      const int end = i + (*at)->tactic.unit_count;
      reach[end] = fmin(reach[end], reach[i] + (*at)->seconds);
      (*at)->regret = reach[i] + (*at)->seconds + rest[end] - rest[0];
    }
  }
}

/* Compiling is most of a build, so what could not win even if it were much faster than guessed is not tried.
 */
static void drop_hopeless(Region *region, double leeway) {
  /* A library's estimate is no reason to drop anything, so until it is timed it counts as slow. */
  for (Place *place = region->places; place < region->places + region->count; place++)
    EACH(at, place->candidates)
      if ((*at)->tactic.unforeseeable) (*at)->seconds *= 10;
  region_weigh(region);
  for (Place *place = region->places; place < region->places + region->count; place++) {
    int kept = 0;
    EACH(at, place->candidates)
      if ((*at)->tactic.unforeseeable || (*at)->regret <= (*at)->seconds * (1 - 1 / leeway))
        place->candidates.items[kept++] = *at;
    place->candidates.count = kept;
  }
}

/* A candidate is tried if it shares a unit with another, or is not to be trusted. */
static void mark_contested(Region *region) {
  for (Place *place = region->places; place < region->places + region->count; place++)
    EACH(candidate, place->candidates)
      for (int k = 0; k < (*candidate)->tactic.unit_count; k++) place[k].ways++;
  for (Place *place = region->places; place < region->places + region->count; place++)
    EACH(candidate, place->candidates)
      for (int k = 0; k < (*candidate)->tactic.unit_count; k++)
        place->contested |= place[k].ways > 1 || !(*candidate)->tactic.family->general;
}

static void open_bodies(Search *search, Place *place, const Node *node);

static Region *region_of_units(Search *search, Units units) {
  Region *region = NEW(search->arena, Region, 1);
  *region = (Region){NEW(search->arena, Place, units.count), .count = units.count};
  PUSH(search->arena, search->regions, region);
  for (int i = 0; i < units.count; i++) {
    Place *place = &region->places[i];
    const Node *first = units.items[i].nodes.items[0];
    place->site = (Site){search->arena,
                         &search->kernels->gpu->info,
                         units.items + i,
                         units.count - i,
                         search->options->precision == KILN_FP32,
                         search->kernels->libraries};
    if (node_body_count(first))
      open_bodies(search, place, first);
    else if (first->op != OP_READ_SIZE)
      list_candidates(search, place);
  }
  if (search->timed && !tries_all_named(search->options)) drop_hopeless(region, margin(search->options));
  mark_contested(region);
  return region;
}

Region *region_of_graph(Search *search, const Graph *graph) {
  return region_of_units(search, units_of(search->arena, graph, !search->options->reference));
}

/* ---- The copies that carry values into, around and out of bodies ---- */

/* Adds a unit that stores `from` by `layout`. Its node and result are in no graph. */
static void add_copy(Arena *arena, Units *units, const Node *control, Value *from, Layout layout) {
  Node *node = NEW(arena, Node, 1);
  Value *to = NEW(arena, Value, 1);
  *to = (Value){.graph = from->graph,
                .id = layout.owner->id,
                .type = from->type,
                .shape = from->shape,
                .producer = node,
                .is_output = true,
                .layout = layout};
  *node = (Node){.op = OP_MAP, .origin = control->origin, .scalar = SCALAR_COPY};
  PUSH(arena, node->inputs, from);
  PUSH(arena, node->outputs, to);
  Unit unit = {.outputs = node->outputs};
  PUSH(arena, unit.nodes, node);
  PUSH(arena, *units, unit);
}

static Layout dense_in(const Value *whole, const Shape *shape, Dim slices_before) {
  Layout layout = layout_dense(whole->layout.owner, shape);
  layout.offset = dim_mul(slices_before, layout.elements);
  return layout;
}

static void open_bodies(Search *search, Place *place, const Node *node) {
  Arena *arena = search->arena;
  const Control *control = node->control;
  const int kept = node->op == OP_LOOP ? 1 + control->carried : 0; /* the bool, then the carried values */
  Units before = {0}, after = {0};
  for (int i = 0; i < kept; i++) {
    Value *state = control->bodies[0]->inputs.items[i].value;
    add_copy(arena, &before, node, node_input(node, i), state->layout);
    if (i) add_copy(arena, &after, node, state, node->outputs.items[i - 1]->layout);
  }
  for (int which = 0; which < node_body_count(node); which++) {
    const Graph *body = control->bodies[which];
    Units ends = {0};
    for (int i = 0; i < body->outputs.count; i++) {
      Value *result = body->outputs.items[i].value;
      if (i == 0 && kept && !loop_is_conditional(node)) continue;
      add_copy(arena, &ends, node, result,
               i < kept ? body->inputs.items[i].value->layout
               : kept   ? dense_in(node->outputs.items[i - 1], result->shape, control->counter)
                        : dense_in(node->outputs.items[i], result->shape, dim_of(0)));
    }
    place->bodies[which] = region_of_graph(search, body);
    place->ends[which] = region_of_units(search, ends);
  }
  place->before = region_of_units(search, before);
  place->after = region_of_units(search, after);
}

/* ---- Choosing ---- */

void region_choose(Search *search, Region *region) {
  if (!region->count) return;
  for (int i = 0; i < region->count; i++) region->places[i].chosen = NULL;
  const double *rest = times_to_end(region);
  for (int i = 0; i < region->count;) {
    Place *place = &region->places[i];
    double least = INFINITY;
    EACH(candidate, place->candidates) {
      const double total = (*candidate)->seconds + rest[i + (*candidate)->tactic.unit_count];
      if (total < least) least = total, place->chosen = *candidate;
    }
    if (!place->chosen) place->chosen = place_reference(search, place);
    if (place->chosen) candidate_want(search, place, place->chosen);
    i += place->chosen ? place->chosen->tactic.unit_count : 1;
  }
}

void candidate_want(Search *search, const Place *place, Candidate *candidate) {
  if (!candidate->recipe.arena) {
    const Site site = passing_site(&place->site);
    write_out(search, &site, &own_tactics(search, &site).items[candidate->proposal], candidate, true);
    arena_destroy(site.arena);
  }
  for (int i = 0; i < candidate->recipe.launches.count; i++)
    kernels_want(search->kernels, candidate->kernels[i]);
}

const char *candidate_nodes(Arena *arena, const Place *place, const Candidate *candidate) {
  Text names = {.arena = arena};
  Table seen = {.arena = arena};
  for (int i = 0; i < candidate->tactic.unit_count; i++)
    EACH(node, place->site.units[i].nodes) {
      const char *origin = (*node)->origin;
      void **slot = origin ? table_slot(&seen, &origin, sizeof origin) : NULL;
      if (!slot || *slot) continue;
      *slot = *node;
      text_format(&names, "%s%s", names.length ? ", " : "", origin);
    }
  return text_string(&names);
}
