/* Products that follow one another pixel by pixel, as in a bottleneck or a perceptron: the tactics of
 * kernels/hopper/chain.cu. */
#include "base/integer.h"
#include "tactics/hopper/families.h"

#include <math.h>

enum { HEAD, WIDE, TAIL, ROLES };
enum { BARRIER_BYTES = 1024, STRIP_BYTES = 2048, MOST_STAGES = 16 };

typedef struct Chain {
  Product products[ROLES]; /* one without units is absent */
  int unit_count;
} Chain;

typedef struct Choice {
  const Chain *chain;
  int groups, resident, slots, stages;
} Choice;

static bool has(const Chain *chain, int role) { return chain->products[role].unit_count > 0; }
static int columns(const Chain *chain, int role) { return (int)chain->products[role].columns; }
static int row_bytes(const Chain *chain, int role) {
  return has(chain, role) ? columns(chain, role) * product_result_size(&chain->products[role]) : 0;
}
static int depth_bytes(const Chain *chain, int role) {
  return chain->products[role].steps * chain->products[role].span;
}
static int chunk_columns(const Chain *chain) { return 128 / product_result_size(&chain->products[WIDE]); }

/* Whether `next` reads the result of `last` row for row. That input is made its first. */
static bool follows(const Product *last, Product *next) {
  if (next->input_count == 2 && next->inputs[1].x == last->result) {
    const ProductInput shortcut = next->inputs[0];
    next->inputs[0] = next->inputs[1];
    next->inputs[1] = shortcut;
  }
  const ProductInput *input = &next->inputs[0];
  return input->x == last->result && input->is_matrix && next->column_axis == last->column_axis &&
         input->steps * (int64_t)next->depth == last->columns;
}

/* A result is not in memory until the kernel ends, so only the next product can have it. */
static bool is_passed_only_on(const Site *site, const Chain *chain, int role) {
  int readers = 0;
  EACH(user, chain->products[role].result->users) readers += site_holds(site, chain->unit_count, *user);
  for (int i = 0; i < chain->unit_count; i++)
    EACH(node, site->units[i].nodes)
      EACH(input, (*node)->inputs)
        if (!site_holds(site, chain->unit_count, (*input)->producer) && (*input)->producer &&
            node_is_free((*input)->producer) &&
            (*input)->layout.owner == chain->products[role].result->layout.owner)
          return false;
  return readers == 1;
}

static void take_shuffle(const Site *site, int first, Product *product) {
  Product shuffled = *product;
  if (product_take_shuffle(site, first, &shuffled) && shuffled.stores_vectors) *product = shuffled;
}

static bool match_chain(const Site *site, const int *unit_counts, Chain *chain) {
  *chain = (Chain){0};
  const Product *last = NULL;
  for (int role = HEAD; role < ROLES; role++) {
    Product *product = &chain->products[role];
    if (!unit_counts[role]) continue;
    if (!hopper_match(site, chain->unit_count, unit_counts[role], product) ||
        !product_is_fetchable(product) || !product->result_is_matrix || product->inputs[0].group ||
        (last && !follows(last, product)))
      return false;
    if (product->planes > 1 || product_period(product) < product->steps ||
        (role == WIDE ? row_bytes(chain, role) % 128 != 0
                      : product->columns % 32 != 0 || product->columns > MOST_TILE_COLUMNS))
      return false;
    if (role == WIDE && !unit_counts[TAIL]) take_shuffle(site, chain->unit_count, product);
    chain->unit_count += product->unit_count;
    last = product;
  }
  return (!has(chain, HEAD) || is_passed_only_on(site, chain, HEAD)) &&
         (!has(chain, TAIL) || (chain->products[TAIL].span == 128 && is_passed_only_on(site, chain, WIDE)));
}

static int registers(const Chain *chain) {
  const int for_head = columns(chain, HEAD) / 2 + 32;
  const bool rounds = has(chain, TAIL) && chain->products[TAIL].operand == KILN_FLOAT32;
  const int for_wide =
      depth_bytes(chain, WIDE) / 8 + chunk_columns(chain) / 2 + (rounds ? 32 : 16) + columns(chain, TAIL) / 2;
  return (int)max_of(for_head, for_wide) + 28;
}

static int stage_bytes(const Choice *c) {
  const Chain *chain = c->chain;
  const int rows = 64 * c->groups, head = (rows + columns(chain, HEAD)) * chain->products[HEAD].span;
  const int input = rows * chain->products[WIDE].span,
            chunk = depth_bytes(chain, WIDE) * chunk_columns(chain) + columns(chain, TAIL) * 128;
  return (int)round_up(max_of(head, max_of(input, chunk)), 1024);
}

static int bytes_beside_stages(const Choice *c) {
  int bytes = 4 * c->groups * c->slots * STRIP_BYTES + BARRIER_BYTES;
  for (int role = HEAD; role < ROLES; role++)
    if (has(c->chain, role))
      bytes += columns(c->chain, role) * (product_is_scaled(&c->chain->products[role]) ? 8 : 4);
  return bytes;
}

static Dim tile_count(const Choice *c) {
  return dim_ceil_div(c->chain->products[WIDE].rows, dim_of(64 * (int64_t)c->groups));
}

static double estimate(const Choice *c, const Site *site) {
  const Chain *chain = c->chain;
  const double rows = 64 * c->groups, in_turn = turns(site, tile_count(c));
  const double together = fmin(in_turn, c->resident) * c->groups;
  double weights = 0, finished = 0;
  for (int role = HEAD; role < ROLES; role++) {
    weights += (double)depth_bytes(chain, role) * columns(chain, role);
    finished += columns(chain, role);
  }
  const double moved = rows * (depth_bytes(chain, has(chain, HEAD) ? HEAD : WIDE) +
                               2 * row_bytes(chain, WIDE) + row_bytes(chain, TAIL));
  const double multiplying = multiplying_seconds(site, rows * weights);
  const double stalled = finished * c->groups * 6.6e-9 + 0.6 * multiplying / c->stages;
  const double busy =
      in_turn * fmax(0.8 * multiplying + stalled / together, (weights + moved) / MULTIPROCESSOR_INTAKE);
  return kernel_seconds(site, chain->unit_count, busy);
}

static void offer(const Site *site, const Chain *chain, Tactics *tactics) {
  static const struct {
    int groups, resident, registers, slots;
  } shapes[] = {{1, 1, 255, 5}, {1, 2, 168, 4}, {2, 1, 240, 3}, {2, 1, 240, 5}, {3, 1, 160, 3}};
  for (int i = 0; i < COUNT_OF(shapes); i++) {
    Choice choice = {chain, shapes[i].groups, shapes[i].resident, shapes[i].slots, 0};
    const int room = shared_budget(site->device, choice.resident) - bytes_beside_stages(&choice);
    choice.stages = (int)min_of(room / stage_bytes(&choice), MOST_STAGES);
    if (choice.stages < 3 || registers(chain) > shapes[i].registers) continue;
    const char *name = arena_format(site->arena, "%d rows, %d stages, %d slots, %d resident",
                                    64 * choice.groups, choice.stages, choice.slots, choice.resident);
    PUSH(site->arena, *tactics,
         (Tactic){.unit_count = chain->unit_count,
                  .name = name,
                  .estimate = estimate(&choice, site),
                  .choice = arena_copy(site->arena, &choice, sizeof choice)});
  }
}

static void propose(const Site *site, Tactics *tactics) {
  static const int unit_counts[][ROLES] = {{1, 1, 0}, {1, 2, 0}, {0, 1, 1}, {0, 2, 1}, {1, 1, 1}, {1, 2, 1}};
  for (int i = 0; i < COUNT_OF(unit_counts); i++) {
    Chain chain;
    if (match_chain(site, unit_counts[i], &chain))
      offer(site, arena_copy(site->arena, &chain, sizeof chain), tactics);
  }
}

static void emit(const Site *site, const Tactic *tactic, Recipe *recipe) {
  static const char *const names[ROLES] = {"Head", "Wide", "Tail"};
  const Choice *c = tactic->choice;
  const Chain *chain = c->chain;
  const int rows = 64 * c->groups, threads = c->groups == 1 ? 160 : 128 * c->groups + 128;
  Launch *launch = recipe_launch(recipe, "hopper/chain.cu");
  const Setting settings[] = {{"HAS_HEAD", has(chain, HEAD)}, {"HAS_TAIL", has(chain, TAIL)},
                              {"GROUPS", c->groups},          {"THREADS", threads},
                              {"RESIDENT", c->resident},      {"SLOTS", c->slots},
                              {"STAGES", c->stages},          {"STAGE_BYTES", stage_bytes(c)}};
  launch_settings(launch, settings, COUNT_OF(settings));
  /* Of each of several consumers. What they leave goes to the warp that fetches, which is short of them too.
   */
  launch_define(launch, "REGISTERS", "%d", c->groups == 3 ? 160 : registers(chain) > 232 ? 240 : 232);
  for (int role = HEAD; role < ROLES; role++) {
    const Product *product = &chain->products[role];
    if (!has(chain, role)) {
      launch_define(launch, names[role], "Wide"); /* so that code which never runs still compiles */
      continue;
    }
    const int bytes = row_bytes(chain, role), span = bytes % 64 ? 32 : bytes % 128 ? 64 : 128;
    const bool is_first = role == HEAD || (role == WIDE && !has(chain, HEAD));
    product_describe(launch, site, chain->unit_count, product, names[role],
                     (Transport){is_first ? rows : 0, rows,
                                 .strip_width = span / product_result_size(product),
                                 .unstored = site_keeps(site, chain->unit_count, product->stored)});
  }
  const int64_t room = (int64_t)site->device->multiprocessors * c->resident;
  launch->step.grid[0] = dim_min(tile_count(c), dim_of(room));
  launch_define_direction(launch);
  launch->step.threads = threads;
  launch->step.shared_bytes = c->stages * stage_bytes(c) + bytes_beside_stages(c);
  launch->step.tensor_cores = true;
}

const Family hopper_chain = {"chain", false, propose, emit};
