/* Graphs. Each launch runs the nodes in another of the orders that the edges allow. */
#include "driver.h"

struct CUgraphNode_st {
  CUgraph graph;
  int index;
};

typedef struct Node {
  CUgraphNode handle; /* which the source graph owns */
  Work work;
} Node;

typedef struct Edge {
  int from, to;
} Edge;

struct CUgraph_st {
  Handle handle;
  Node *nodes;
  Edge *edges;
  int node_count, edge_count;
};

struct CUgraphExec_st {
  struct CUgraph_st copy;
  CUgraph source;
};

CUgraph graph_create(void) { return handle_create(GRAPH, sizeof(struct CUgraph_st)); }

static void add_node(CUgraph graph, CUgraphNode handle, Work work) {
  graph->nodes = reallocarray(graph->nodes, graph->node_count + 1, sizeof *graph->nodes);
  graph->nodes[graph->node_count++] = (Node){handle, work};
}

static CUgraphNode new_node(CUgraph graph, Work work) {
  CUgraphNode handle = malloc(sizeof *handle);
  *handle = (struct CUgraphNode_st){graph, graph->node_count};
  add_node(graph, handle, work);
  return handle;
}

static void add_edge(CUgraph graph, Edge edge) {
  graph->edges = reallocarray(graph->edges, graph->edge_count + 1, sizeof *graph->edges);
  graph->edges[graph->edge_count++] = edge;
}

void graph_append(CUgraph graph, Work work) {
  const int index = new_node(graph, work)->index;
  if (index) add_edge(graph, (Edge){index - 1, index});
}

static CUresult connect_nodes(CUgraph graph, CUgraphNode from, CUgraphNode to) {
  REQUIRE(from && to && from != to && from->graph == graph && to->graph == graph,
          "an edge needs two nodes of its graph");
  for (const Edge *edge = graph->edges; edge != graph->edges + graph->edge_count; edge++)
    REQUIRE(edge->from != from->index || edge->to != to->index, "the edge from node %d to %d exists already",
            from->index, to->index);
  add_edge(graph, (Edge){from->index, to->index});
  return CUDA_SUCCESS;
}

static CUresult destroy(void *handle, HandleKind kind) {
  PASS_ON(handle_check(handle, kind));
  CUgraph graph = handle;
  for (int i = 0; i < graph->node_count; i++) {
    if (kind == GRAPH) free(graph->nodes[i].handle);
    free(graph->nodes[i].work.data);
  }
  free(graph->nodes);
  free(graph->edges);
  handle_destroy(graph);
  return CUDA_SUCCESS;
}

/* Returns memory to free, or NULL if the edges form a cycle. */
static int *shuffled_order(CUgraph graph) {
  int *order = calloc(graph->node_count + 1, sizeof *order),
      *blockers = calloc(graph->node_count + 1, sizeof *blockers);
  int done = 0, ready = 0;
  for (int i = 0; i < graph->edge_count; i++) blockers[graph->edges[i].to]++;
  for (int i = 0; i < graph->node_count; i++)
    if (!blockers[i]) order[ready++] = i;
  for (; done < ready; done++) {
    const unsigned pick = done + random_below(ready - done);
    const int node = order[pick];
    order[pick] = order[done];
    order[done] = node;
    for (const Edge *edge = graph->edges; edge != graph->edges + graph->edge_count; edge++)
      if (edge->from == node && !--blockers[edge->to]) order[ready++] = edge->to;
  }
  free(blockers);
  if (done == graph->node_count) return order;
  free(order);
  return NULL;
}

static CUresult node_work(Work *work, const CUDA_KERNEL_NODE_PARAMS *node) {
  return kernel_work(work, node->func, (Index3){node->gridDimX, node->gridDimY, node->gridDimZ},
                     (Index3){node->blockDimX, node->blockDimY, node->blockDimZ}, node->sharedMemBytes,
                     node->kernelParams);
}

CUresult cuGraphCreate(CUgraph *graph, unsigned flags) {
  CALL(IN_CONTEXT);
  REQUIRE(!flags, "cuGraphCreate takes no flags");
  *graph = graph_create();
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
  CALL(RELEASING);
  return destroy(graph, GRAPH);
}

CUresult cuGraphAddKernelNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *dependencies, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS *parameters) {
  CALL(IN_CONTEXT);
  PASS_ON(handle_check(graph, GRAPH));
  Work work = {0};
  PASS_ON(node_work(&work, parameters));
  *node = new_node(graph, work);
  for (size_t i = 0; i < count; i++) PASS_ON(connect_nodes(graph, dependencies[i], *node));
  return CUDA_SUCCESS;
}

CUresult cuGraphAddDependencies_v2(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to,
                                   const CUgraphEdgeData *data, size_t count) {
  CALL(IN_CONTEXT);
  PASS_ON(handle_check(graph, GRAPH));
  for (size_t i = 0; i < count; i++) {
    const CUgraphEdgeData edge = data ? data[i] : (CUgraphEdgeData){0};
    const bool programmatic = edge.type == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
    REQUIRE(
        !edge.to_port && (programmatic ? card_sm() >= 90 && edge.from_port : !edge.type && !edge.from_port),
        "this card has no edge of type %d from port %d to port %d", edge.type, edge.from_port, edge.to_port);
    PASS_ON(connect_nodes(graph, from[i], to[i]));
    graph->nodes[to[i]->index].work.grid.overlaps |= programmatic;
  }
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
  CALL(IN_CONTEXT);
  (void)flags;
  PASS_ON(handle_check(graph, GRAPH));
  int *order = shuffled_order(graph);
  REQUIRE(order, "the graph has a cycle");
  free(order);
  *executable = handle_create(GRAPH_EXEC, sizeof **executable);
  (*executable)->source = graph;
  CUgraph copy = &(*executable)->copy;
  for (int i = 0; i < graph->node_count; i++)
    add_node(copy, graph->nodes[i].handle, work_copy(&graph->nodes[i].work));
  for (int i = 0; i < graph->edge_count; i++) add_edge(copy, graph->edges[i]);
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  CALL(RELEASING);
  return destroy(executable, GRAPH_EXEC);
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS *parameters) {
  CALL(IN_CONTEXT);
  PASS_ON(handle_check(executable, GRAPH_EXEC));
  PASS_ON(handle_check(executable->source, GRAPH));
  REQUIRE(node && node->graph == executable->source && node->index < executable->copy.node_count,
          "the node is not in this executable graph");
  Work work = {0}, *old = &executable->copy.nodes[node->index].work;
  PASS_ON(node_work(&work, parameters));
  work.grid.overlaps = old->grid.overlaps;
  free(old->data);
  *old = work;
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  CALL(IN_CONTEXT);
  PASS_ON(handle_check_local(executable, GRAPH_EXEC));
  CUgraph graph = &executable->copy;
  int *order = shuffled_order(graph);
  CUresult result = CUDA_SUCCESS;
  for (int i = 0; i < graph->node_count && !result; i++)
    result = submit(stream, work_copy(&graph->nodes[order[i]].work));
  free(order);
  return result;
}
