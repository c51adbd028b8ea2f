#include "image/lanes.h"

#include "base/arena.h"
#include "base/integer.h"

#include <errno.h>
#include <omp.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

typedef struct Worker {
  const Jobs *jobs;
  int lane;
  pthread_t thread;
  sem_t finished, delivered;
  atomic_bool stopping;
  kiln_status status;
  char message[2048];
} Worker;

int core_count(void) { return omp_get_num_procs(); }

static void await(sem_t *semaphore) {
  while (sem_wait(semaphore) != 0 && errno == EINTR) continue;
}

static void do_job(Worker *worker, size_t job) {
  Attempt attempt;
  TRY(attempt) {
    worker->jobs->work(worker->jobs->state, worker->lane, job);
  }
  worker->status = attempt.status;
  if (attempt.status) snprintf(worker->message, sizeof worker->message, "%s", kiln_last_error());
}

static void *work(void *state) {
  Worker *worker = state;
  const Jobs *jobs = worker->jobs;
  for (size_t job = (size_t)worker->lane; job < jobs->count && !worker->stopping;
       job += (size_t)jobs->lane_count) {
    do_job(worker, job);
    sem_post(&worker->finished);
    await(&worker->delivered);
  }
  return NULL;
}

static void deliver(const Jobs *jobs, int lane, size_t job) {
  if (!jobs->deliver(jobs->state, lane, job)) fail(KILN_CANCELLED, "the run was cancelled");
}

static void stop(void *state) {
  Worker *worker = state;
  worker->stopping = true;
  sem_post(&worker->delivered);
  pthread_join(worker->thread, NULL);
}

static void run_on_threads(Arena *arena, const Jobs *jobs, int count) {
  Worker *workers = NEW(arena, Worker, count);
  for (int lane = 0; lane < count; lane++) {
    Worker *worker = &workers[lane];
    worker->jobs = jobs;
    worker->lane = lane;
    sem_init(&worker->finished, 0, 0);
    sem_init(&worker->delivered, 0, 0);
    const int error = pthread_create(&worker->thread, NULL, work, worker);
    if (error) fail(KILN_OUT_OF_MEMORY, "cannot start a thread: %s", strerror(error));
    arena_defer(arena, stop, worker);
  }
  for (size_t job = 0; job < jobs->count; job++) {
    Worker *worker = &workers[job % (size_t)count];
    await(&worker->finished);
    if (worker->status) fail(worker->status, "%s", worker->message);
    deliver(jobs, worker->lane, job);
    sem_post(&worker->delivered);
  }
}

void lanes_run(const Jobs *jobs) {
  const int count = (int)min_of(jobs->lane_count, (int64_t)jobs->count);
  for (size_t job = 0; count == 1 && job < jobs->count; job++) {
    jobs->work(jobs->state, 0, job);
    deliver(jobs, 0, job);
  }
  if (count <= 1) return;
  Arena *arena = arena_create(NULL);
  Attempt attempt;
  TRY(attempt) {
    run_on_threads(arena, jobs, count);
  }
  arena_destroy(arena);
  rethrow(&attempt);
}
