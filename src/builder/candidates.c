#include "builder/candidates.h"

#include <math.h>
#include <stdlib.h>

/* How many tactics of one length a timed search tries, and how far behind the best guess they may be. */
enum { SHORTLIST = 8 };
static const double SHORTLIST_MARGIN = 2;

static Hash hash_dim(Hash so_far, Dim dim) { return hash_integer(so_far, dim_optimum(dim)); }

static Hash hash_step(Hash key, const Step *step) {
  for (int axis = 0; axis < 3; axis++) key = hash_dim(key, step->grid[axis]);
  EACH(argument, step->arguments) {
    key = hash_dim(hash_integer(key, argument->address.buffer), argument->number);
    if (!argument->map) continue;
    for (int axis = 0; axis < argument->map->rank; axis++)
      key = hash_dim(hash_dim(key, argument->map->sizes[axis]), argument->map->strides[axis]);
  }
  return key;
}

static Candidate *write_out(Search *search, const Site *site, const Tactic *tactic) {
  const DeviceInfo *device = site->device;
  Candidate *candidate = NEW(search->arena, Candidate, 1);
  *candidate = (Candidate){.tactic = *tactic,
                           .recipe = {.arena = search->arena, .pantry = search->pantry},
                           .key = hash_integer(hash_string((Hash){0}, device->name), device->multiprocessors),
                           .seconds = tactic->estimate};
  tactic->family->emit(site, tactic, &candidate->recipe);
  candidate->kernels = NEW(search->arena, Kernel *, candidate->recipe.launches.count);
  for (int i = 0; i < candidate->recipe.launches.count; i++) {
    const Launch *launch = candidate->recipe.launches.items[i];
    Kernel *kernel = kernels_find(search->kernels, launch_source(launch), launch->step.shared_bytes);
    candidate->kernels[i] = kernel;
    candidate->key = hash_step(hash_bytes(candidate->key, &kernel->key, sizeof kernel->key), &launch->step);
  }
  return candidate;
}

static bool fits_workspace(const Candidate *candidate, size_t workspace) {
  size_t scratch = 0;
  EACH(memory, candidate->recipe.memories)
    if (!memory->owner && !memory->packed) scratch += (size_t)memory->bytes;
  return scratch <= workspace;
}

static void propose(const Family *const *families, const Site *site, Tactics *tactics) {
  for (; *families; families++) {
    const int first = tactics->count;
    (*families)->propose(site, tactics);
    for (int i = first; i < tactics->count; i++) tactics->items[i].family = *families;
  }
}

/* Ties keep the order of proposal, so that builds repeat. */
static int by_length_then_estimate(const void *left, const void *right) {
  const Tactic *a = *(const Tactic *const *)left, *b = *(const Tactic *const *)right;
  if (a->unit_count != b->unit_count) return a->unit_count - b->unit_count;
  if (a->estimate != b->estimate) return a->estimate < b->estimate ? -1 : 1;
  return a < b ? -1 : 1;
}

static bool makes_shortlist(const Search *search, int rank, double behind) {
  if (!search->timed) return rank == 0;
  return search->options->search == KILN_SEARCH_EXHAUSTIVE ||
         (rank < SHORTLIST && behind <= SHORTLIST_MARGIN);
}

static void list_candidates(Search *search, Place *place) {
  const Site *site = &place->site;
  Tactics tactics = {0};
  propose(general_families, site, &tactics);
  ASSERT(tactics.count > 0);
  place->reference = write_out(search, site, &tactics.items[0]);
  if (search->options->reference)
    tactics.count = 1;
  else
    propose(fast_families, site, &tactics);

  const Tactic **ranked = NEW(search->arena, const Tactic *, tactics.count), *best = NULL;
  for (int i = 0; i < tactics.count; i++) ranked[i] = &tactics.items[i];
  qsort(ranked, (size_t)tactics.count, sizeof(Tactic *), by_length_then_estimate);
  for (int i = 0, rank = 0; i < tactics.count; i++) {
    const Tactic *tactic = ranked[i];
    if (!best || best->unit_count != tactic->unit_count) rank = 0;
    if (rank && !makes_shortlist(search, rank, tactic->estimate / best->estimate)) continue;
    Candidate *candidate = tactic == tactics.items ? place->reference : write_out(search, site, tactic);
    if (!fits_workspace(candidate, search->options->workspace)) continue;
    if (rank++ == 0) best = tactic;
    PUSH(search->arena, place->candidates, candidate);
  }
  if (!place->candidates.count || place->candidates.items[0]->tactic.unit_count > 1)
    fail(KILN_INVALID_ARGUMENT, "%s needs more scratch memory than the workspace allows; raise --workspace",
         candidate_nodes(place, place->reference));
}

static void open_bodies(Search *search, Place *place, const Node *node);

static Region *region_of_units(Search *search, Units units) {
  Region *region = NEW(search->arena, Region, 1);
  *region = (Region){NEW(search->arena, Place, units.count), units.count};
  PUSH(search->arena, search->regions, region);
  for (int i = 0; i < units.count; i++) {
    Place *place = &region->places[i];
    const Node *first = units.items[i].nodes.items[0];
    place->site = (Site){search->arena, &search->kernels->gpu->info, units.items + i, units.count - i,
                         search->options->precision == KILN_FP32};
    if (node_body_count(first))
      open_bodies(search, place, first);
    else if (first->op != OP_READ_SIZE)
      list_candidates(search, place);
    EACH(candidate, place->candidates)
      for (int k = 0; k < (*candidate)->tactic.unit_count; k++)
        place[k].contested |= place->candidates.count > 1;
  }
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
  Layout layout = {.owner = whole->layout.owner, .offset = dim_mul(slices_before, shape_elements(shape))};
  shape_dense_strides(shape, layout.strides);
  return layout;
}

static void open_bodies(Search *search, Place *place, const Node *node) {
  Arena *arena = search->arena;
  const Control *control = &node->control;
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
               : kept   ? dense_in(node->outputs.items[i - 1], &result->shape, control->counter)
                        : dense_in(node->outputs.items[i], &result->shape, dim_of(0)));
    }
    place->bodies[which] = region_of_graph(search, body);
    place->ends[which] = region_of_units(search, ends);
  }
  place->before = region_of_units(search, before);
  place->after = region_of_units(search, after);
}

/* ---- Choosing ---- */

void region_choose(Region *region) {
  if (!region->count) return;
  double *rest = NEW(region->places->site.arena, double, region->count + 1);
  for (int i = region->count - 1; i >= 0; i--) {
    Place *place = &region->places[i];
    place->chosen = place->reference; /* if every candidate was wrong */
    rest[i] = place->reference ? INFINITY : rest[i + 1];
    EACH(candidate, place->candidates) {
      const double total = (*candidate)->seconds + rest[i + (*candidate)->tactic.unit_count];
      if (total < rest[i]) rest[i] = total, place->chosen = *candidate;
    }
    if (isinf(rest[i])) rest[i] = place->reference->tactic.estimate + rest[i + 1];
  }
  for (Place *place = region->places; place < region->places + region->count; place++)
    for (int k = 1; place->chosen && k < place->chosen->tactic.unit_count; k++) place[k].chosen = NULL;
}

void candidate_want(Kernels *kernels, const Candidate *candidate) {
  for (int i = 0; i < candidate->recipe.launches.count; i++) kernels_want(kernels, candidate->kernels[i]);
}

const char *candidate_nodes(const Place *place, const Candidate *candidate) {
  Text names = {.arena = place->site.arena};
  Table seen = {.arena = place->site.arena};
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
