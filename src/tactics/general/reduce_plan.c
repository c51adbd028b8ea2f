/* Chooses how the threads of a reduction, a window or a thin product divide the work. */
#include "tactics/general/reduce.h"

#include <math.h>
#include <string.h>

enum { MAX_KEPT_LANES = 32, LEAST_ITEMS_A_SPLIT = 8 };

Nodes reductions_of(const Site *site) {
  Nodes nodes = {0};
  EACH(node, site->units->nodes)
    if ((*node)->op == site->units->anchor->op) PUSH(site->arena, nodes, *node);
  return nodes;
}

/* A stream of gathered rows moves with the axes that seem to leave it alone too, as if far apart. */
static void spread_gathered_rows(const Probe *probe, Stream *stream) {
  const int inner = shortest_stride(stream->strides, probe->count);
  if (!stream->gathered || inner == NO_AXIS || stream->strides[inner] != 1) return;
  for (int k = 0; k < probe->count; k++) {
    if (stream->strides[k] || dim_is(probe->extents[k], 1)) continue;
    stream->strides[k] = (int64_t)INT32_MAX - k;
    stream->bytes *= (double)dim_optimum(probe->extents[k]);
  }
}

static Streams streams_of(const Site *site, const Shape *depth) {
  Probe probe = probe_create(site);
  const Dim *kept = probe_add_axes(&probe, node_output(site->units->anchor)->shape);
  const Dim *term = probe_add_axes(&probe, depth);
  const Nodes reductions = reductions_of(site);
  EACH(node, reductions) {
    terms_element(probe.formula, *node, kept, term);
    formula_bind(probe.formula, node_output(*node), "0");
  }
  Streams streams = probe_streams(&probe);
  EACH(stream, streams) spread_gathered_rows(&probe, stream);
  if (!streams.count) PUSH(site->arena, streams, (Stream){.element_bytes = 4});
  return streams;
}

static bool is_ranking(const Site *site) {
  const Nodes reductions = reductions_of(site);
  EACH(node, reductions)
    if (terms_combiner(*node) == COMBINE_ARGMAX || terms_combiner(*node) == COMBINE_ARGMIN) return true;
  return false;
}

/* Vectors run the way the heaviest operand lies. A product adds a tile along which that operand is reused. */
static ReducePlan lay_out(const Site *site, bool large_tiles) {
  const Node *anchor = site->units->anchor;
  const Shape *kept = node_output(anchor)->shape, depth = terms_depth(anchor);
  const Streams streams = streams_of(site, &depth);
  const bool slides = anchor->op == OP_CONV || anchor->op == OP_WINDOW;
  const Stream *main = slides ? streams.items : heaviest_stream(&streams),
               result = stream_of_value(site_result(site));
  const int64_t *kept_strides = slides ? result.strides : main->strides,
                *depth_strides = main->strides + kept->rank;
  const int width =
      (int)min_of(slides ? 16 / main->element_bytes : vector_width(&streams), is_ranking(site) ? 4 : 8);
  ReducePlan plan = {.kept = space_create(kept, kept_strides), .depth = space_create(&depth, depth_strides)};
  plan.element_bytes = main->element_bytes;
  plan.by_rows = shortest_stride(main->strides, kept->rank + depth.rank) >= kept->rank;
  if (slides) {
    if (plan.kept.run_count && plan.kept.runs->axes[0] == 1)
      space_vectorise(&plan.kept, 0, width, NULL, NO_AXIS);
    /* A few filters over many channels: a thread takes all filters, and neighbours share a pixel's channels.
     */
    const bool few_filters =
        anchor->op == OP_CONV && anchor->window->groups == 1 && dim_optimum(kept->dims[1]) <= 4;
    if (few_filters) space_tile(&plan.kept, 1, 4);
    if (anchor->op == OP_CONV && depth_strides[depth.rank - 1] == 1) {
      space_tile(&plan.depth, depth.rank - 1, few_filters ? width : 4);
      if (few_filters && plan.by_rows)
        plan.across =
            (int)min_of(power_of_two_from(dim_optimum(depth.dims[depth.rank - 1]) / width + 1) / 2, 8);
    }
    /* Neighbouring windows share loads, most of all at stride 1. */
    const bool strided = anchor->window->stride[anchor->window->rank - 1] > 1;
    const int neighbours = strided ? 1 + (anchor->op == OP_CONV) : MAX_KEPT_LANES / width > 7 ? 7 : 4;
    if (large_tiles) space_tile(&plan.kept, kept->rank - 1, neighbours);
    return plan;
  }
  space_vectorise(plan.by_rows ? &plan.depth : &plan.kept, 0, width,
                  plan.by_rows ? depth_strides : kept_strides, NO_AXIS);
  for (int axis = kept->rank - 1; axis >= 0 && node_is_product(anchor); axis--)
    if (!kept_strides[axis])
      space_tile(&plan.kept, axis, (int)min_of(MAX_KEPT_LANES / space_lanes(&plan.kept), 8));
  return plan;
}

/* Until the card is busy, threads share an item while each has more than `share` items of its depth. */
static void divide_work(const Site *site, ReducePlan *plan, int64_t share) {
  const int64_t kept = max_of(dim_optimum(space_items(&plan->kept)), 1),
                depth = dim_optimum(space_items(&plan->depth));
  const int64_t lanes = (int64_t)space_lanes(&plan->kept) * space_lanes(&plan->depth),
                busy = busy_threads(site);
  const bool rereads = reduce_rereads(site);
  int64_t side = plan->by_rows ? 1 : min_of(power_of_two_from(kept), 8);
  /* A few long sums would leave most multiprocessors idle, and two neighbours still fill a sector. But with
   * terms enough for splits to fill the card, memory sets the pace, and it is fastest in whole lines. */
  const bool splits_fill_card = kept * depth >= busy * LEAST_ITEMS_A_SPLIT;
  while (!splits_fill_card && side > 2 && kept / side < site->device->multiprocessors / 4 &&
         depth * side > 256 * max_of(share, 4) && space_lanes(&plan->kept) >= 4)
    side /= 2;
  const int64_t most = (rereads && plan->by_rows ? 1024 : 256) / side;
  int64_t across = max_of(plan->across, 1);
  for (; across < most && depth > across; across *= 2) {
    const int64_t each = ceil_div(depth, across);
    const bool idle = kept * across < busy && each > share;
    /* Fewer than four neighbours would each store to a line of their own. */
    const bool scattered =
        plan->by_rows && across < 32 && (each > share || (across < 4 && stores_terms(site)));
    const bool spills = rereads && each * lanes > 32 && (plan->by_rows || depth * lanes <= 32 * most);
    if (!idle && !scattered && !spills) break;
  }
  plan->across = (int)across;
  plan->threads = (int)max_of(across * side, 128);
  const int64_t splits =
      min_of(2 * busy / (kept * across), depth / (across * max_of(share, LEAST_ITEMS_A_SPLIT)));
  plan->splits = splits < 4 ? 1 : (int)min_of(splits, across * MAX_SPLITS_A_THREAD);
}

/* Without a loop, values that several passes need stay in registers and neighbouring windows share loads. */
static void choose_unroll(const Site *site, ReducePlan *plan) {
  const Op op = site->units->anchor->op;
  const int64_t lanes = (int64_t)space_lanes(&plan->kept) * space_lanes(&plan->depth);
  const int64_t budget = op == OP_CONV || op == OP_WINDOW ? 300
                         : plan->resident_threads > 512   ? HELD_TERMS
                                                          : 2 * HELD_TERMS;
  const int64_t trips =
      ceil_div(dim_range(space_items(&plan->depth)).max, (int64_t)plan->across * plan->splits);
  plan->unroll = (int)max_of(min_of(power_of_two_from(32 / lanes), 8), op == OP_MATMUL ? 4 : 1);
  if (trips <= min_of(budget / lanes, 32)) {
    plan->unroll = (int)max_of(trips, 1);
    return;
  }
  for (int at = 0; at < plan->depth.run_count && plan->across == 1; at++) {
    const Dim row = dim_div(plan->depth.runs[at].extent, dim_of(plan->depth.runs[at].tile));
    if (dim_is(row, 1)) continue;
    if (dim_is_constant(row) && row.offset > 1 && row.offset <= min_of(budget / lanes, 16))
      plan->unroll = (int)row.offset;
    break;
  }
}

/* 0 unless the node convolves with more than 3 x 3 taps, for which a thread loops and waits on each trip. */
static int64_t wide_filter_taps(const Node *node) {
  int64_t taps = 1;
  for (int k = 0; node->op == OP_CONV && k < node->window->rank; k++)
    taps *= dim_optimum(node->window->size[k]);
  return taps > 9 ? taps : 0;
}

/* The sums of a group normalisation over a channels-last image find each element by divisions, and load it
 * alone. */
static double term_seconds(const Site *site) {
  const Nodes sums = reductions_of(site);
  ASSERT(sums.count);
  const Node *first = sums.items[0], *source = node_input(first, 0)->producer;
  if (node_is_map(source, SCALAR_CAST)) source = node_input(source, 0)->producer;
  if (first->op != OP_REDUCE || first->reduce.axes & 3 || !source || source->op != OP_RESHAPE) return 3e-9;
  const Value *image = node_input(source, 0);
  const bool channels_last =
      image->shape->rank > 2 && dim_is(image->layout.strides[1], 1) && !dim_is(image->shape->dims[1], 1);
  return channels_last && sums.count > 1 ? 150e-9 : 3e-9;
}

/* A thread waits for memory once in each trip of its loop, and alone it issues every other cycle. */
static double thread_seconds(const Site *site, const ReducePlan *plan) {
  const int64_t items =
      ceil_div(dim_optimum(space_items(&plan->depth)), (int64_t)plan->across * plan->splits);
  const int64_t terms = items * space_lanes(&plan->kept) * space_lanes(&plan->depth);
  return 0.25e-6 * (double)max_of(ceil_div(items, plan->unroll) - 1, 0) + term_seconds(site) * (double)terms +
         0.03e-6 * log2(plan->across) + (plan->splits > 1 ? 1e-6 : 0);
}

static void offer_once(const Site *site, Tactics *tactics, ReducePlan plan, double seconds) {
  choose_unroll(site, &plan);
  const char *split =
      plan.splits > 1
          ? arena_format(site->arena, plan.clustered ? ", clusters of %d" : ", split %d ways", plan.splits)
          : "";
  const int side = plan.threads / plan.across;
  const char *abreast =
      !plan.by_rows && plan.across > 1 && side > 8 ? arena_format(site->arena, ", %d abreast", side) : "";
  const char *name = arena_format(site->arena, "tiles of %d, %d thread%s each%s%s", space_lanes(&plan.kept),
                                  plan.across, plan.across > 1 ? "s" : "", abreast, split);
  EACH(known, *tactics)
    if (!strcmp(known->name, name)) return;
  seconds = LAUNCH_SECONDS + hypot(seconds - LAUNCH_SECONDS, thread_seconds(site, &plan));
  offer(site, tactics, name, seconds, &plan, sizeof plan);
}

static void offer_plan(const Site *site, Tactics *tactics, ReducePlan plan, int64_t share,
                       double efficiency) {
  divide_work(site, &plan, share);
  /* Without a split, it saves a launch and needs no workspace, but may leave most of the card idle. A product
   * offers that first, as it is compiled just to check faster families against. */
  ReducePlan whole = plan;
  whole.splits = 1;
  const double whole_seconds = estimate_seconds(site, 1, efficiency / plan.splits);
  if (node_is_product(site->units->anchor)) offer_once(site, tactics, whole, whole_seconds);
  offer_once(site, tactics, plan, estimate_seconds(site, 1, efficiency));
  offer_once(site, tactics, whole, whole_seconds);
}

/* Of what a plan moves, the share that is not read anew for a later launch. */
static double share_moved_once(const Site *site, const ReducePlan *plan) {
  if (plan->splits == 1 || plan->clustered) return 1;
  const int stores = stores_terms(site);
  return (1.0 + stores) / (reduce_passes(site, plan).count + 2 * stores);
}

void reduce_propose(const Site *site, Tactics *tactics) {
  const Node *anchor = site->units->anchor;
  if (!anchor || (node_is_product(anchor) && !product_is_slim(anchor))) return;
  if (anchor->op == OP_REDUCE || anchor->op == OP_MATMUL ||
      (anchor->op == OP_CONV && product_has_few_rows(anchor))) {
    const ReducePlan plan = lay_out(site, false);
    double efficiency = anchor->op == OP_REDUCE ? 0.8 : 0.4;
    ReducePlan large = plan;
    if (anchor->op == OP_REDUCE && reduce_plan_large(site, &large)) {
      /* What this plan cannot keep on the chip, none can. */
      const double once = share_moved_once(site, &large);
      offer_once(site, tactics, large, estimate_seconds(site, 1, 0.95 * once));
      efficiency *= once;
    }
    offer_plan(site, tactics, plan, 4, efficiency);
    offer_plan(site, tactics, plan, 1, efficiency * 0.95);
    offer_plan(site, tactics, plan, 16, efficiency * 0.9);
  } else if (anchor->op == OP_WINDOW || anchor->op == OP_CONV) {
    const ReducePlan tiled = lay_out(site, true), plain = lay_out(site, false);
    const bool many = dim_optimum(space_items(&tiled.kept)) * 4 >= busy_threads(site);
    const double efficiency = anchor->op == OP_WINDOW ? 0.8 : wide_filter_taps(anchor) ? 0.15 : 0.4;
    offer_plan(site, tactics, many ? tiled : plain, 64, efficiency);
    offer_plan(site, tactics, many ? plain : tiled, 64, efficiency * 0.95);
    offer_plan(site, tactics, plain, 9, efficiency * 0.9);
    if (!many) offer_plan(site, tactics, plain, 4, efficiency * 0.8);
  }
}
