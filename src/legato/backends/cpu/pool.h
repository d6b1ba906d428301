// The threads that share out a kernel's units. One caller at a time, who works too.
//
// A job is cut into chunks, each with a ticket from one ever-growing series. Whoever takes a ticket
// runs that chunk, and the job cannot be replaced before it has. So the caller waits for chunks and
// never for threads, and one that the system has put aside holds nothing up.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

// A decoder's kernels come microseconds apart, and waking a thread takes tens of them.
#define AWAKE_NANOSECONDS 500000

typedef void Kernel(void** buffers, const idx* sizes, i32* error_flag, i32 check_id, idx begin, idx end);

typedef struct {
  Kernel* kernel;
  void** buffers;
  const idx* sizes;
  i32* error_flag;
  idx check_id, units, chunks, threads;
} Job;

static Job job;
static u64 first_ticket;
static _Atomic u64 next_ticket, end_ticket, finished;
static _Atomic int sleepers;
static int helpers;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t posted = PTHREAD_COND_INITIALIZER;
// Held for the length of a job. A fork waits for it, since a kernel may hold a lock of OpenBLAS's.
static pthread_mutex_t running = PTHREAD_MUTEX_INITIALIZER;

static bool run_a_chunk(void) {
  for (u64 ticket = next_ticket; ticket < end_ticket;) {
    if (atomic_compare_exchange_weak(&next_ticket, &ticket, ticket + 1)) {
      const idx chunk = ticket - first_ticket;
      const idx begin = job.units * chunk / job.chunks, end = job.units * (chunk + 1) / job.chunks;
      job.kernel(job.buffers, job.sizes, job.error_flag, job.check_id, begin, end);
      ++finished;
      return true;
    }
  }
  return false;
}

static i64 now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000ll + time.tv_nsec;
}

static void* help(void* unused) {
  for (;;) {
    for (i64 busy = now(); now() - busy < AWAKE_NANOSECONDS;) {
      if (run_a_chunk()) busy = now();
      else sched_yield();
    }
    pthread_mutex_lock(&mutex);
    ++sleepers;
    if (next_ticket >= end_ticket) pthread_cond_wait(&posted, &mutex);
    --sleepers;
    pthread_mutex_unlock(&mutex);
  }
  return unused;
}

static void hold_jobs(void) { pthread_mutex_lock(&running); }
static void allow_jobs(void) { pthread_mutex_unlock(&running); }

// A forked child has none of the threads.
static void forget_threads(void) {
  helpers = sleepers = 0;
  next_ticket = finished = end_ticket;
  pthread_mutex_init(&mutex, 0);
  pthread_cond_init(&posted, 0);
  allow_jobs();
}

__attribute__((constructor)) static void start(void) {
  pthread_atfork(hold_jobs, allow_jobs, forget_threads);
}

static void share_out(const Job* given) {
  if (given->chunks <= 1) {
    given->kernel(given->buffers, given->sizes, given->error_flag, given->check_id, 0, given->units);
    return;
  }
  for (pthread_t thread; helpers + 1 < given->threads; ++helpers)
    if (pthread_create(&thread, 0, help, 0)) break;
  job = *given;
  first_ticket = end_ticket;
  end_ticket += job.chunks;
  if (sleepers) {
    pthread_mutex_lock(&mutex);
    pthread_cond_broadcast(&posted);
    pthread_mutex_unlock(&mutex);
  }
  while (finished < end_ticket)
    if (!run_a_chunk()) sched_yield();
}

void run(const Job* given) {
  hold_jobs();
  share_out(given);
  allow_jobs();
}
