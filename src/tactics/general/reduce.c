/* Units that combine terms without tiles in shared memory: reductions and chains of them (softmax,
 * normalisation), pooling, and products that are thin (depthwise convolutions, few rows).
 *
 * In each pass, threads take turns at the terms, then combine across the block. Blocks that share an item
 * combine across their cluster; without one, a launch ends with the pass, and later ones combine what it
 * left. */
#include "tactics/general/reduce.h"

typedef struct Reducer {
  const Site *site;
  const ReducePlan *plan;
  Arena *arena;
  Pass *passes;
  int lanes;
  Dim items;
  /* Of the launch being written. */
  Kernel kernel;
  int finished; /* passes whose results are known */
  Dim item, member, split;
} Reducer;

/* A term, made ready before any is combined so that all loads are on their way at once. */
typedef struct Term {
  int lane;
  const char *condition, *value;
} Term;
typedef ARRAY(Term) Terms;

/* Storing starts with the terms that were read last, which the caches still hold. */
static Dim from_the_end(Kernel *kernel, Dim index, Dim count) {
  return formula_index(kernel->formula, dim_sub(dim_plus(count, -1), index), count);
}

static void begin_launch(Reducer *reducer, Recipe *recipe, int splits, bool stores) {
  const ReducePlan *plan = reducer->plan;
  const Dim across = dim_of(plan->across), side = dim_of(plan->threads / plan->across);
  const Dim groups = dim_ceil_div(reducer->items, side);
  Kernel *kernel = &reducer->kernel;
  *kernel = kernel_begin_body(reducer->site, recipe, dim_times(groups, splits), plan->threads);
  terms_pack_filter(kernel, reducer->passes->node);
  kernel->resident_threads = plan->resident_threads;
  if (stores && splits > 1 && !plan->clustered)
    kernel->block = from_the_end(kernel, kernel->block, dim_times(groups, splits));
  Dim group = kernel->block;
  reducer->split = dim_of(0);
  if (plan->clustered) {
    group = formula_index(kernel->formula, dim_div(kernel->block, dim_of(splits)), groups);
    reducer->split = dim_mod(kernel->block, dim_of(splits));
  } else if (splits > 1) {
    group = dim_mod(kernel->block, groups);
    reducer->split = formula_index(kernel->formula, dim_div(kernel->block, groups), dim_of(splits));
  }
  const Dim place = plan->by_rows ? dim_div(kernel->thread, across) : dim_mod(kernel->thread, side);
  reducer->member = plan->by_rows ? dim_mod(kernel->thread, across) : dim_div(kernel->thread, side);
  reducer->item = kernel_guard_item(kernel, dim_add(dim_mul(group, side), place), reducer->items);
  reducer->finished = 0;
}

/* Finds the lane's index, and binds the results so far to its accumulators. */
static void enter_lane(Reducer *reducer, int lane, Dim *index) {
  space_index(&reducer->plan->kept, reducer->item, lane, index);
  Formula *formula = reducer->kernel.formula;
  for (const Pass *pass = reducer->passes; pass < reducer->passes + reducer->finished; pass++) {
    const char *member = pass->ranks ? ".position" : pass->second ? ".plain()" : "";
    const char *total =
        arena_format(reducer->arena, "%s%s[%d]%s", node_is_byte_product(pass->node) ? "(float)" : "",
                     pass->name, lane, member);
    /* An empty axis has no extreme. It gives 0, as on the CPU. */
    if (pass->ranks && dim_range(space_items(&reducer->plan->depth)).min < 1)
      total = arena_format(reducer->arena, "(%s == highest<i64>() ? 0 : %s)", total, total);
    formula_bind(formula, node_output(pass->node), total);
    if (pass->second)
      formula_bind(formula, node_output(pass->second),
                   formula_let(formula, KILN_FLOAT32, "%s[%d].about(%s)", pass->name, lane,
                               formula_value(formula, pass->centre, index)));
  }
}

static void begin_pass(Reducer *reducer, const Pass *pass) {
  formula_line(reducer->kernel.formula, "%s %s[%d];\n  start_all<%s>(%s);", pass->accumulator, pass->name,
               reducer->lanes, pass->combiner, pass->name);
}

static void combine_terms(Reducer *reducer, const Pass *pass, const Terms *terms) {
  EACH(term, *terms)
    formula_line(reducer->kernel.formula, "take<%s>(%s[%d], %s, %s);", pass->combiner, pass->name, term->lane,
                 term->condition, term->value);
}

/* Fields are padded to the last, which is the widest. */
static int totals_bytes(const Reducer *reducer, const Pass *pass) {
  return reducer->lanes * pass->field_count * size_of(pass->fields[pass->field_count - 1].type);
}

static void end_pass(Reducer *reducer, const Pass *pass) {
  const ReducePlan *plan = reducer->plan;
  const int spacing = plan->by_rows ? 1 : plan->threads / plan->across;
  Step *step = &reducer->kernel.launch->step;
  reducer->finished++;
  if (plan->across == 1) return;
  formula_line(reducer->kernel.formula, "combine_threads<%s, %d, %d>(%s);", pass->combiner, plan->across,
               spacing, pass->name);
  const int64_t bytes = (int64_t)plan->threads * totals_bytes(reducer, pass);
  if (plan->across * spacing > 32) step->shared_bytes = (int)max_of(step->shared_bytes, bytes);
}

/* The index is into `shape`, of which the result may be a reshape. */
static void store_element(Reducer *reducer, const Shape *shape, const Dim *index) {
  Formula *formula = reducer->kernel.formula;
  EACH(result, reducer->site->units->outputs) {
    Dim own[MAX_RANK];
    index_reshape(shape, index, (*result)->shape, own);
    formula_store(formula, *result, own, formula_value(formula, *result, own));
  }
}

static void visit_item(Reducer *reducer, const Pass *pass, Dim item, Terms *terms) {
  const Space *space = &reducer->plan->depth;
  Formula *formula = reducer->kernel.formula;
  for (int lane = 0; lane < reducer->lanes; lane++) {
    Dim index[MAX_RANK], depth[MAX_RANK];
    enter_lane(reducer, lane, index);
    for (int part = 0; part < space_lanes(space); part++) {
      const Dim before = formula_guard(formula, space_index(space, item, part, depth));
      if (pass) {
        Term term = {.lane = lane, .value = terms_element(formula, pass->node, index, depth)};
        term.condition = node_is_product(pass->node) ? "true" : formula_guarded(formula);
        if (pass->ranks)
          term.value = arena_format(reducer->arena, "{%s, %s}", term.value,
                                    formula_integer(formula, index_flatten(&space->shape, depth)));
        if (pass->second)
          term.value = arena_format(reducer->arena, "%s::term(%s)", pass->combiner, term.value);
        PUSH(reducer->arena, *terms, term);
      } else {
        for (int k = 0; k < space->shape.rank; k++) depth[k] = dim_add(depth[k], index[k]);
        store_element(reducer, node_input(reducer->passes->node, 0)->shape, depth);
      }
      formula_unguard(formula, before);
    }
  }
}

/* Goes through this thread's share of the depth, for a pass or, without one, to store the result. */
static void sweep(Reducer *reducer, const Pass *pass) {
  const ReducePlan *plan = reducer->plan;
  Kernel *kernel = &reducer->kernel;
  const Dim items = space_items(&plan->depth);
  const Dim trips = dim_ceil_div(items, dim_of((int64_t)plan->across * plan->unroll * plan->splits));
  const bool loops = dim_range(trips).max > 1;
  if (loops)
    kernel_scope(kernel, "#pragma unroll 1\n  for (%s trip = 0; trip < %s; trip++) {", integer_type(trips),
                 launch_size(kernel->launch, trips));
  Dim trip = loops ? dim_index(kernel->dims, "trip", trips) : dim_of(0);
  if (loops && !pass) trip = from_the_end(kernel, trip, trips);
  const Dim first = dim_times(dim_add(dim_times(trip, plan->splits), reducer->split), plan->unroll);
  Terms terms = {0};
  for (int turn = 0; turn < plan->unroll; turn++) {
    const Dim before = formula_guard(kernel->formula, dim_of(1));
    const Dim item = dim_add(dim_times(dim_plus(first, turn), plan->across), reducer->member);
    visit_item(reducer, pass, kernel_guard_item(kernel, item, items), &terms);
    formula_unguard(kernel->formula, before);
  }
  if (pass) combine_terms(reducer, pass, &terms);
  if (loops) kernel_scope(kernel, "  }");
}

static void run_pass(Reducer *reducer, const Pass *pass) {
  begin_pass(reducer, pass);
  sweep(reducer, pass);
  end_pass(reducer, pass);
}

static Dim partial_offset(const Reducer *reducer, Dim split, int lane) {
  return dim_plus(dim_times(dim_add(dim_mul(split, reducer->items), reducer->item), reducer->lanes), lane);
}

static void store_partials(Reducer *reducer, const Pass *pass) {
  Formula *formula = reducer->kernel.formula;
  formula_guard(formula, dim_less(reducer->member, dim_of(1)));
  for (int lane = 0; lane < reducer->lanes; lane++) {
    const Dim offset = partial_offset(reducer, reducer->split, lane);
    for (const Field *field = pass->fields; field < pass->fields + pass->field_count; field++)
      formula_write(formula, field->partials, field->type, offset,
                    arena_format(reducer->arena, "%s[%d]%s", pass->name, lane, field->member));
  }
}

static void combine_partials(Reducer *reducer, const Pass *pass) {
  Formula *formula = reducer->kernel.formula;
  Terms terms = {0};
  begin_pass(reducer, pass);
  for (int first = 0; first < reducer->plan->splits; first += reducer->plan->across) {
    const Dim split = dim_plus(reducer->member, first);
    const Dim before = formula_guard(formula, dim_less(split, dim_of(reducer->plan->splits)));
    for (int lane = 0; lane < reducer->lanes; lane++) {
      const Dim offset = partial_offset(reducer, split, lane);
      Text fields = {.arena = reducer->arena};
      for (const Field *field = pass->fields; field < pass->fields + pass->field_count; field++)
        text_format(&fields, "%s, ", formula_read(formula, field->partials, field->type, offset));
      const char *value = arena_format(reducer->arena, "%s{%s}", pass->accumulator, text_string(&fields));
      PUSH(reducer->arena, terms, (Term){lane, formula_guarded(formula), value});
    }
    formula_unguard(formula, before);
  }
  combine_terms(reducer, pass, &terms);
  end_pass(reducer, pass);
}

static void store_result(Reducer *reducer) {
  Formula *formula = reducer->kernel.formula;
  if (stores_terms(reducer->site)) {
    sweep(reducer, NULL);
    return;
  }
  formula_guard(formula, dim_less(dim_add(reducer->member, reducer->split), dim_of(1)));
  for (int lane = 0; lane < reducer->lanes; lane++) {
    Dim index[MAX_RANK];
    enter_lane(reducer, lane, index);
    store_element(reducer, &reducer->plan->kept.shape, index);
  }
}

static void reserve_partials(const Reducer *reducer, Recipe *recipe, Pass *pass) {
  const Dim count = dim_times(reducer->items, (int64_t)reducer->lanes * reducer->plan->splits);
  for (Field *field = pass->fields; field < pass->fields + pass->field_count; field++)
    field->partials = recipe_scratch(recipe, dim_times(count, size_of(field->type)));
}

/* Mailboxes lie behind what combine_threads uses. */
static void open_mailboxes(Reducer *reducer, const Passes *passes) {
  const ReducePlan *plan = reducer->plan;
  Launch *launch = reducer->kernel.launch;
  int *end = &launch->step.shared_bytes;
  EACH(pass, *passes)
    *end = (int)max_of(*end, round_up((int64_t)plan->threads * totals_bytes(reducer, pass), 16));
  EACH(pass, *passes) {
    formula_line(reducer->kernel.formula, "open_mailbox(%d);", pass->mailbox = *end);
    *end += 16 + plan->splits * plan->threads / plan->across * (int)round_up(totals_bytes(reducer, pass), 16);
  }
  formula_line(reducer->kernel.formula, "cluster_arrive();");
  launch_define(launch, "CLUSTER", "%d", launch->cluster = plan->splits);
}

static void emit_one_launch(Reducer *reducer, Recipe *recipe, const Passes *passes) {
  const ReducePlan *plan = reducer->plan;
  begin_launch(reducer, recipe, plan->splits, true);
  Formula *formula = reducer->kernel.formula;
  if (plan->clustered) open_mailboxes(reducer, passes);
  EACH(pass, *passes) {
    run_pass(reducer, pass);
    if (!plan->clustered) continue;
    if (pass == passes->items) formula_line(formula, "cluster_wait();");
    formula_line(formula, "combine_cluster<%s, %d>(%s, %d);", pass->combiner, plan->threads / plan->across,
                 pass->name, pass->mailbox);
  }
  store_result(reducer);
  kernel_end_body(&reducer->kernel);
}

/* A launch that only combines partial totals is all latency, so many threads share each item. */
static const ReducePlan *plan_gathering(const Reducer *reducer) {
  ReducePlan *plan = arena_copy(reducer->arena, reducer->plan, sizeof *plan);
  if (plan->by_rows) return plan;
  plan->across = (int)min_of(power_of_two_from(plan->splits) / 2, 64);
  plan->threads = 128;
  return plan;
}

static void emit_launch_for_each_pass(Reducer *reducer, Recipe *recipe, const Passes *passes) {
  EACH(pass, *passes) reserve_partials(reducer, recipe, pass);
  for (int next = 0; next <= passes->count; next++) {
    const bool last = next == passes->count, gathers = last && !stores_terms(reducer->site);
    if (gathers) reducer->plan = plan_gathering(reducer);
    begin_launch(reducer, recipe, gathers ? 1 : reducer->plan->splits, last);
    for (int k = 0; k < next; k++) combine_partials(reducer, &passes->items[k]);
    if (last) {
      store_result(reducer);
    } else {
      run_pass(reducer, &passes->items[next]);
      store_partials(reducer, &passes->items[next]);
    }
    kernel_end_body(&reducer->kernel);
  }
}

static void emit(const Site *site, const Tactic *tactic, Recipe *recipe) {
  const ReducePlan *plan = tactic->choice;
  const Passes passes = reduce_passes(site, plan);
  Reducer reducer = {.site = site,
                     .plan = plan,
                     .arena = recipe->arena,
                     .passes = passes.items,
                     .lanes = space_lanes(&plan->kept),
                     .items = space_items(&plan->kept)};
  (plan->splits > 1 && !plan->clustered ? emit_launch_for_each_pass : emit_one_launch)(&reducer, recipe,
                                                                                       &passes);
}

const Family reduce_family = {"reduce", true, reduce_propose, emit};
