// What ranks tell each other: that a call has begun, how far a tile has come, and when to give up.
//
// A rank's shared memory:   | Header | 4 areas of tagged words | 2 areas of receive buffers |
//
// Call n uses the areas n % 4 and n % 2. A tagged word holds the tag of its call and 4 bytes: in the LL protocol
// those are data, and otherwise the word is a flag that counts slices.
//
// With HOSTED, a rank has the same again in host memory, for the peers that cannot reach its GPU.

const int TICKETS_PER_CALL = 256, SIGNATURE_BITS = 16;
const i64 HALT_NS = 60000000000;
enum Fault { NONE, SILENT, DIFFERENT, ABSENT, CUT_OFF };

const int HOST_FAULT = 30, FAULT = 31;
struct Header {
  u64 begun[32];  // per rank: the number of its latest call, and that call's signature; and then any fault
  u64 tickets, spoiled;  // `spoiled` is the last call that has failed
};

// Pinned memory, through which the kernels and their host hear of each other's failures.
// Reads of one line of host memory take turns, so each block has its own.
struct Report { u64 fault, is_released, halts, is_cut_off[256][16]; };

struct Peer { char *shared, *input, *output; };

// The sets of ranks are bit masks.
struct Call {
  char *input, *output;
  const uint4* tasks;
  Header* mine;
  volatile Report* report;
  const struct Hop* routes;
  i64 unit_bytes, timeout_ns, buffer_bytes;
  double per_round;
  unsigned rank, signature, warps, width, slices, rounds;
  unsigned peers, hosted, sends_to, visits, visitors;  // a visit is an access to another rank's arrays; WRITES if any is a store
  // With NETWORK, a call is several launches, each for some of the beats.
  struct {
    char* messages;
    volatile i64* progress;
    i64 marker, cell_bytes;
    int cells, first_beat, end_beat, is_last;
  } stage;
  Spoiling spoiling;
  Arguments given;
  Peer peer[RANKS + HOSTED];  // and then this rank's own host memory

  __device__ bool is_hosted(int rank) const { return HOSTED && hosted >> rank & 1; }
  __device__ Header* header(int rank) const { return (Header*)peer[rank].shared; }
  __device__ Header* inbox(int rank) const { return is_hosted(rank) ? header(RANKS + HOSTED - 1) : mine; }
  __device__ bool continues() const { return NETWORK && stage.first_beat; }
};

__device__ u64 of_lane(u64 value, int lane) { return __shfl_sync(ALL, value, lane); }
__device__ char* of_lane(char* pointer, int lane) { return (char*)of_lane((u64)pointer, lane); }

// By how many calls the word `theirs` is ahead of `mine`. The count may wrap.
__device__ i64 lead(u64 theirs, u64 mine) { return (i64)((theirs | 0xffff) - (mine | 0xffff)) >> SIGNATURE_BITS; }

// What is rare stays out of line: a small call takes as long as its instructions take to fetch.

// Ends this rank's kernels, now and later, and tells its host and its peers, who pass it on. Returns true, for
// "give up".
__device__ __noinline__ bool fail(const Call& call, u64 begun, u64 fault) {
  call.report->fault = fault;
#pragma unroll 1
  for (int rank = 0; rank < RANKS; rank++)
    if (call.peers >> rank & 1 || rank == call.rank)
      store_relaxed(call.header(rank)->begun + (call.is_hosted(rank) ? HOST_FAULT : FAULT), fault);
  // The stream is held while the host ends the process, or aborts NCCL, which would send what was never written.
  const i64 hold = call.report->halts ? HALT_NS : NETWORK && !call.stage.is_last ? call.timeout_ns : 0;
  for (i64 since = nanoseconds(); nanoseconds() - since < hold && !call.report->is_released;) __nanosleep(1000000);
  if (atomicExch(&call.mine->spoiled, begun) != begun) spoil(call.output, call.spoiling, 0, 1);
  return true;
}
__device__ bool blame(const Call& call, u64 begun, Fault kind, int peer) { return fail(call, begun, kind | peer << 8 | call.rank << 16); }

// A rank that never began the call, or began another, is to blame before the one waited for. So the latter gets
// more time, in which news of the former can spread.
__device__ __noinline__ bool gives_up(const Call& call, u64 begun, i64 since, int awaited) {
  for (int word = HOST_FAULT; word <= FAULT; word++)
    if (u64 fault = load_relaxed(call.inbox(word)->begun + word)) return fail(call, begun, fault);
  const i64 waited = nanoseconds() - since;
#pragma unroll 1
  for (int rank = 0; rank < RANKS; rank++) {
    if (!(call.peers >> rank & 1)) continue;
    const u64 theirs = load_relaxed(call.inbox(rank)->begun + rank);
    if (lead(theirs, begun) == 0 && theirs != begun) return blame(call, begun, DIFFERENT, rank);
    if (lead(theirs, begun) < 0 && waited > call.timeout_ns) return blame(call, begun, ABSENT, rank);
  }
  return waited - waited / 16 > call.timeout_ns && blame(call, begun, SILENT, awaited);
}

struct Spin {
  unsigned turns = 0;
  i64 since = 0;
};

struct Warp {
  const Call& call;
  int lane;
  u64 begun;   // this call's number and signature, of which the low half is its tag
  u64 theirs;  // the same of the lane's rank, as last seen
  mutable bool has_left;

  __device__ unsigned tag() const { return begun; }
  __device__ unsigned number() const { return tag() >> SIGNATURE_BITS; }
  __device__ unsigned words(int calls_ahead = 0) const { return HEADER_BYTES + (number() + calls_ahead) % 4 * WORD_BYTES; }
  __device__ i64 buffers() const { return HEADER_BYTES + 4 * WORD_BYTES + number() % 2 * call.buffer_bytes; }

  // For every turn of a lane's spin.
  __device__ bool is_patient(Spin& spin, int awaited) const {
    if (++spin.turns % 1024) return true;
    if (spin.turns == 1024) spin.since = nanoseconds();
    return !gives_up(call, begun, spin.since, awaited);
  }

  // A poll of host memory crosses the bus, so the longer the wait, the rarer they become.
  __device__ void nap(const Spin& spin, int awaited) const {
    if (call.is_hosted(awaited)) __nanosleep(min(spin.turns, 32u) * 128);
    else if (spin.turns > 32) __nanosleep(64);
  }

  // The whole block calls these two. Until the first returns, the kernel before this one may still run, but it
  // has its number. The count lives on the GPU, so that a captured launch can be replayed.
  __device__ void prepare() {
    const u64 tickets = call.continues() ? 0 : blockIdx.x ? 1 : TICKETS_PER_CALL + 1 - gridDim.x;
    if (threadIdx.x == 0) begun = add_relaxed(&call.mine->tickets, tickets) - call.continues() * TICKETS_PER_CALL;
    if (threadIdx.x < 32) theirs = look();
    await_earlier_kernels();
  }
  // No signature is 0, so that says "give up".
  __device__ bool begin() { return begun = from_first_thread(threadIdx.x < 32 && meet_peers() ? begun : 0); }

  __device__ u64 look() const { return load_acquire(call.inbox(lane)->begun + lane); }

  // Wait until the peers' memory may be used: their areas once they have begun the call before, and their arrays
  // once they have begun this one. Lane t looks after rank t.
  __device__ bool meet_peers() {
    begun = (of_lane(begun, 0) / TICKETS_PER_CALL + 1) << SIGNATURE_BITS | call.signature;
    if (NETWORK && blockIdx.x == 0 && lane == 0) call.stage.progress[0] = call.stage.marker, call.stage.progress[1] = nanoseconds();
    if (OVERLAPS && lane == FAULT) theirs = load_relaxed(call.mine->begun + FAULT);  // the last kernel may have failed since
    if (call.continues() && lane == FAULT && call.report->is_cut_off[blockIdx.x][0] && !theirs) theirs = CUT_OFF | call.rank << 16;
    bool goes_on = lane < HOST_FAULT || !theirs || !fail(call, begun, theirs);
    if (__any_sync(ALL, !goes_on)) return false;
    // The end of the last kernel has already ordered all that this rank did before.
    if (blockIdx.x == 0 && (call.peers >> lane & 1 || lane == call.rank)) store_relaxed(call.header(lane)->begun + call.rank, begun);
    // Any hosted peer may still be reading what this rank wrote to its host memory in an earlier call.
    const bool visits = DIRECT && call.visits >> lane & 1;
    // NCCL would only fail on a message of another size, so none leaves before the machine's ranks agree.
    const bool meets = visits || (NETWORK && !call.continues() && call.peers >> lane & 1);
    const bool needs = meets || call.sends_to >> lane & 1 || (lane < RANKS && call.is_hosted(lane));
    for (Spin spin; needs && lead(theirs, begun) < meets - 1 && (goes_on = is_patient(spin, lane)); theirs = look())
      if (HOSTED) nap(spin, lane);
    if (meets && goes_on && theirs != begun && (visits || !lead(theirs, begun))) goes_on = !blame(call, begun, DIFFERENT, lane);
    // Each call wipes a row of the area that nobody may write yet, so no word outlives the period of the tags.
    if (blockIdx.x == 0 && !call.continues()) {
      const unsigned at = words(2) + number() / 4 % (WORD_BYTES / 512) * 512 + lane * 16;
      store_pair((char*)call.mine + at, 0, 0);
      if (HOSTED && !__any_sync(ALL, !goes_on)) store_pair((char*)call.inbox(HOST_FAULT) + at, 0, 0);
    }
    return !__any_sync(ALL, !goes_on);
  }

  // For a spare warp of a small call: let the next kernel's launch begin. On a shared GPU that must not take the
  // room of a rank that is still to come, so only once all have begun.
  __device__ void usher() const {
#pragma unroll 1
    for (int turn = 0; turn < 64; turn++)
      if (!__any_sync(ALL, lane < RANKS && lead(load_relaxed(call.mine->begun + lane), begun) < 0)) return admit_next_kernel();
  }

  // Until each lane's own flag number `flag` has counted to `needed`, where that is positive.
  __device__ bool await(unsigned flag, int needed, int peer) const {
    const u64* word = (const u64*)((char*)call.inbox(peer) + words()) + flag;
    bool goes_on = true;
    for (Spin spin; needed > 0 && goes_on; goes_on = is_patient(spin, peer)) {
      const u64 seen = load_acquire(word);
      if (seen >> 32 == tag() && (int)seen >= needed) break;
      nap(spin, peer);
    }
    __syncwarp();
    return !__any_sync(ALL, !goes_on);
  }

  __device__ u64* flag_of(int peer, unsigned flag) const { return (u64*)(call.peer[peer].shared + words()) + flag; }

  // Each lane sets a flag of its `peer` to `count`, where that is positive, after all that the warp has done.
  __device__ void signal(unsigned flag, int count, int peer) const {
    __syncwarp();
    if (count > 0) store_release(flag_of(peer, flag), (u64)tag() << 32 | count);
  }

  // Once all its warps are through with the arrays of other ranks, the block says so. True for the warp that does.
  __device__ bool leave(bool is_done) const {
    has_left = true;
    if (!all_of_block(is_done) || threadIdx.x >= 32) return false;
    const unsigned flag = blockIdx.x * 32 + call.rank;
    if (WRITES) signal(flag, call.visits >> lane & 1, lane);
    else if (call.visits >> lane & 1) store_after_loads(flag_of(lane, flag), (u64)tag() << 32 | 1);
    return true;
  }
  // The whole block calls it: no rank moves on while a visitor may be in its arrays.
  __device__ void end(bool is_done) const {
    if (has_left ? threadIdx.x < 32 : leave(is_done)) await(blockIdx.x * 32 + lane, call.visitors >> lane & 1, lane);
  }

  // On emulated links, each lane's bytes from or to another rank wait for their turn on the wires.
  __device__ void pace(int other, bool reads, i64 bytes) const {
#ifdef HOPS
    const int pair = reads ? other * RANKS + call.rank : call.rank * RANKS + other;
    if (other != call.rank && bytes > 0) cross(call.routes + pair * HOPS, bytes, 1 + reads);
    __syncwarp();
#endif
  }
};
