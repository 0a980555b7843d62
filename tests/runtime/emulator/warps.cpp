// A GPU on which every thread of a launch is a coroutine, and which finds data races.
//
// The CPU would hide a missing fence, so the order that the PTX memory model promises is followed apart from
// the one in which things happen: each warp has a vector clock. One warp's access comes before another's only
// through a barrier, the end of a kernel, or a release that an acquire has read. Any other conflict is counted.

#include <sched.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "warps.h"

const int MOST_RANKS = 4, WARPS_PER_RANK = 4, WARPS = MOST_RANKS * WARPS_PER_RANK;

// How far each warp is known to have come; and then, how far at least its loads have.
struct Clock : std::array<unsigned, 2 * WARPS> {
  void join(const Clock& other) {
    for (size_t warp = 0; warp < size(); warp++) (*this)[warp] = max((*this)[warp], other[warp]);
  }
};
struct Meeting { u64 arrivals, offered[2][32 * WARPS_PER_RANK]; };
struct Actor { Meeting meeting; int number; Clock clock; };
struct Block { Meeting meeting; Clock clock[2]; unsigned threads; };
typedef void* Paused[5];
struct Thread { ucontext_t start; Paused paused; Place place; Actor* warp; Block* block; u64 in_warp, in_block; bool done; };
struct History { int writer; unsigned written; Clock read; };

std::mutex memory;
std::unordered_map<u64, History> histories;    // per 4 bytes of data
std::unordered_map<const u64*, Clock> released;  // per flag
Clock between_kernels[MOST_RANKS];
extern "C" { long races; }

thread_local Paused scheduler;
thread_local Thread* running;
thread_local Clock at_launch;
const Place& place() { return running->place; }

// swapcontext would make a system call each time, so a context only starts a thread.
__attribute__((noipa)) void resume(Paused paused) { paused[0] ? __builtin_longjmp(paused, 1) : (void)setcontext(&running->start); }
__attribute__((noipa)) void hand_over(Paused from, Paused to) {
  if (!__builtin_setjmp(from)) resume(to);
}

const u64* meet(Meeting& meeting, u64& met, unsigned members, unsigned member, u64 value) {
  u64* offered = meeting.offered[++met % 2];
  offered[member] = value;
  meeting.arrivals++;
  while (meeting.arrivals < members * met) hand_over(running->paused, scheduler);
  return offered;
}
const u64* meet_warp(u64 value) { return meet(running->warp->meeting, running->in_warp, 32, threadIdx.x % 32, value); }
const u64* meet_block(u64 value) {
  Actor& warp = *running->warp;
  Clock& common = running->block->clock[running->in_block % 2];
  meet_warp(0);
  if (threadIdx.x % 32 == 0) common.join(warp.clock), warp.clock[warp.number]++;
  const u64* offered = meet(running->block->meeting, running->in_block, running->block->threads, threadIdx.x, value);
  warp.clock.join(common);
  return offered;
}

u64 __shfl_sync(unsigned, u64 value, int lane) { return meet_warp(value)[lane & 31]; }
unsigned __ballot_sync(unsigned, bool vote) {
  const u64* votes = meet_warp(vote);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; lane++) bits |= votes[lane] << lane;
  return bits;
}
u64 from_first_thread(u64 value) { return meet_block(value)[0]; }
bool all_of_block(bool vote) {
  const u64* votes = meet_block(vote);
  return std::count(votes, votes + running->block->threads, 0) == 0;
}

void record(const Actor& warp, u64 at, u64 bytes, bool writes) {
  for (u64 word = at / 4; word < (at + bytes) / 4; word++) {
    History& history = histories[word];
    bool ordered = history.written <= warp.clock[history.writer];
    for (int other = 0; other < WARPS && writes; other++)
      ordered &= history.read[other] <= max(warp.clock[other], warp.clock[WARPS + other]);
    races += !ordered;
    if (writes) history = {warp.number, warp.clock[warp.number], {}};
    else history.read[warp.number] = warp.clock[warp.number];
  }
}

// Like the GPU, it does not forgive a misaligned access.
void check_alignment(const void* at, int bytes) {
  if ((u64)at % bytes) abort();
}
void* touch(const void* at, int bytes, bool writes) {
  std::lock_guard lock(memory);
  check_alignment(at, bytes);
  record(*running->warp, (u64)at, bytes, writes);
  return (void*)at;
}

// Any of these loads may be a spin, so the other threads get their turn.
u64 load_relaxed(const u64* at) {
  hand_over(running->paused, scheduler);
  return check_alignment(at, 8), __atomic_load_n(at, __ATOMIC_SEQ_CST);
}
u64 load_acquire(const u64* at) {
  load_relaxed(at);
  std::lock_guard lock(memory);
  running->warp->clock.join(released[at]);
  return *at;
}
void store(u64* at, u64 value, const Clock& publishes) {
  std::lock_guard lock(memory);
  check_alignment(at, 8);
  released[at] = publishes;
  __atomic_store_n(at, value, __ATOMIC_SEQ_CST);
}
// Even a relaxed store comes after the earlier kernels of its stream.
void store_relaxed(u64* at, u64 value) { store(at, value, at_launch); }
void store_release(u64* at, u64 value) {
  store(at, value, running->warp->clock);
  running->warp->clock[running->warp->number]++;
}
void store_after_loads(u64* at, u64 value) {
  Clock loads = at_launch;
  std::copy_n(running->warp->clock.begin(), WARPS, loads.begin() + WARPS);
  store(at, value, loads);
  running->warp->clock[running->warp->number]++;
}
void load_pair(const char* at, u64& first, u64& second) {
  check_alignment(at, 16), first = load_relaxed((const u64*)at), second = load_relaxed((const u64*)at + 1);
}
void store_pair(char* at, u64 first, u64 second) {
  check_alignment(at, 16), store_relaxed((u64*)at, first), store_relaxed((u64*)at + 1, second);
}
i64 nanoseconds() { return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1); }

// What a rank's other work does to an array, between two kernels.
extern "C" void overwrite(int rank, u64 at, u64 bytes) {
  std::lock_guard lock(memory);
  between_kernels[rank][rank * WARPS_PER_RANK]++;
  record({{}, rank * WARPS_PER_RANK, between_kernels[rank]}, at, bytes, true);
}

thread_local void (*entry)(const void*);
thread_local const void* argument;

extern "C" void launch(void (*kernel)(const void*), int rank, unsigned grid, unsigned per_block, const void* call) {
  const size_t STACK = 1 << 16, count = grid * per_block;
  if (rank >= MOST_RANKS || count > 32 * WARPS_PER_RANK) abort();
  std::vector<Thread> threads(count);
  std::vector<Actor> warps(count / 32);
  std::vector<Block> blocks(grid, {{}, {}, per_block});
  std::unique_ptr<char[]> stacks(new char[count * STACK]);
  entry = kernel, argument = call, at_launch = between_kernels[rank];
  for (size_t number = 0; number < warps.size(); number++) {
    Actor& warp = warps[number] = {{}, int(rank * WARPS_PER_RANK + number), at_launch};
    warp.clock[warp.number]++;
  }
  for (unsigned number = 0; number < count; number++) {
    Thread& thread = threads[number];
    thread.place = {{number % per_block}, {number / per_block}, {grid}, {per_block}};
    thread.warp = &warps[number / 32], thread.block = &blocks[number / per_block];
    getcontext(&thread.start);
    thread.start.uc_stack.ss_sp = &stacks[number * STACK], thread.start.uc_stack.ss_size = STACK;
    makecontext(&thread.start, [] { entry(argument), running->done = true, resume(scheduler); }, 0);
  }
  for (size_t left = count, round = 1; left; round++) {
    for (Thread& thread : threads)
      if (!thread.done) running = &thread, hand_over(scheduler, thread.paused), left -= thread.done;
    if (round % 16 == 0) sched_yield();
  }
  for (const Actor& warp : warps) between_kernels[rank].join(warp.clock);
}
