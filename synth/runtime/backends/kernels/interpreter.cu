// The kernel for any program: each warp runs the tasks that lowering/tasks.py has dealt to it. Data crosses in the
// Simple protocol: it is stored in a receive buffer or in the peer's output, and then a flag is released.

const int NO_STEP = 0xffff;
const int NOBODY = 31;  // the owner of a port that only sets a flag
enum Area { BUFFER, INPUT, OUTPUT, MESSAGE };

// One instruction on one tile of a chunk, for every slice.
union Task {
  u64 word[6];
  struct {
    double start, end;  // of the chunk, as fractions of one slice of its block
    u64 units : 48, divisor : 16;  // the length of the block; that of an average
    double per_tile;    // 1 over the chunk's tiles
    unsigned short tile, tiles, step, next_step;
    unsigned next, cell_rows : 16, operands : 8, ports : 8;
  };
};

// An operand or a target. In a buffer, it is a ring of `cells`, which the slices take in turn. All messages share
// one ring, and `cells` says where in it the first slice lies.
union Port {
  uint4 bits;
  struct {
    u64 offset : 37, is_narrow : 1, cells : 13, reused : 1, area : 2, owner : 5, peer : 5;  // bytes of a buffer, units of an array
    unsigned awaits, signals : 27, halvings : 5;                             // two flags, or 0
  };
};

// A lane's part of a task, fetched while the one before still runs.
struct Fetched {
  uint4 bits;
  Port port;

  __device__ Task task() const {
    Task task;
#pragma unroll
    for (int i = 0; i < 6; i++) task.word[i] = of_lane(i % 2 ? (u64)bits.w << 32 | bits.z : (u64)bits.y << 32 | bits.x, i / 2);
    return task;
  }
};

__device__ Fetched fetch(const Call& call, unsigned number, int lane) {
  const uint4* from = call.tasks + number * (3 + call.width);
  return {prefetch(from + min(lane, 2)), {prefetch(from + 3 + min(lane, (int)call.width - 1))}};
}

// The bytes of its block that a task moves in `turn`, which counts the rounds of all slices.
__device__ void locate(const Call& call, const Task& task, unsigned turn, i64& round_start, i64& from, int& bytes) {
  const unsigned slice = call.slices > 1 ? turn / call.rounds : 0, round = turn - slice * call.rounds;
  const i64 block_bytes = task.units * call.unit_bytes;
  const i64 low = border(task.start, slice, call.slices, block_bytes);
  const i64 high = border(task.end, slice, call.slices, block_bytes);
  // Rounds and tiles are whole rows, as nearly equal as they can be. A message has no room to spare for that.
  const unsigned UNIT = GRAIN != 16 || NETWORK ? GRAIN : ROW_BYTES;
  const auto cut = [](i64 length, double fraction, unsigned count) { return __double2ll_rn(__dmul_rn(__dmul_rn(length, fraction), count)); };
  const i64 first = (u64)low / UNIT, grains = (u64)(high + UNIT - 1) / UNIT - first;
  const i64 before = cut(grains, call.per_round, round), length = cut(grains, call.per_round, round + 1) - before;
  round_start = (first + before) * UNIT;
  from = max(low, round_start + cut(length, task.per_tile, task.tile) * UNIT);
  bytes = max(0LL, min(high, round_start + cut(length, task.per_tile, task.tile + 1) * UNIT) - from);
}

__device__ int halvings_of(int halvings, int port) { return OP == AVG ? __shfl_sync(ALL, halvings, port) : 0; }

// Lane p holds port p: first the operands, then the targets. `reused` has a bit for each.
struct Move {
  char* at;
  int operands, ports, bytes, divisor;
  unsigned reused;
  int halvings, form;

  __device__ Location operator[](int port) const {
    return {of_lane(at, port), halvings_of(halvings, port), WIRE ? (int)__shfl_sync(ALL, form, port) : AS_IT_IS};
  }
};

// For N operands and aligned tiles. Each lane keeps up to 16 loads in flight.
template <int N> __device__ void move_rows(const Move& move, int lane) {
  const int AT_ONCE = N < 8 ? N : 8, ROWS = (N < 3 ? 8 : 16) / AT_ONCE;
#pragma unroll 1
  for (int base = 0; base < move.bytes; base += ROWS * ROW_BYTES) {
    const int at = base + lane * 16, left = move.bytes - at;
    Vector vector[AT_ONCE][ROWS] = {};
    Total total[ROWS];
#pragma unroll
    for (int first = 0; first < N; first += AT_ONCE) {
#pragma unroll
      for (int i = 0; i < AT_ONCE && first + i < N; i++) {
        const char* from = of_lane(move.at, first + i) + at;
#pragma unroll
        for (int row = 0; row < ROWS; row++)
          if (row * ROW_BYTES < left) vector[i][row].bits = load_data(from + row * ROW_BYTES, false);
      }
#pragma unroll
      for (int row = 0; row < ROWS && N > 1; row++)
#pragma unroll
        for (int i = 0; i < AT_ONCE && first + i < N; i++)
          total[row].take(vector[i][row], first + i == 0, halvings_of(move.halvings, first + i));
    }
#pragma unroll
    for (int row = 0; row < ROWS && N > 1; row++) vector[0][row] = total[row].result(move.divisor);
#pragma unroll 1
    for (int port = N; port < move.ports; port++) {
      char* to = of_lane(move.at, port);
      if (HOSTED && !to) continue;
      to += at;
#pragma unroll
      for (int row = 0; row < ROWS; row++)
        if (row * ROW_BYTES < left) store_data(to + row * ROW_BYTES, vector[0][row].bits, move.reused >> port & 1);
    }
  }
}

// All other moves stay out of line.
__device__ __noinline__ void move_otherwise(const Call& call, Move move, i64 position, int lane) {
  move_any<WIRE ? 4 : EPILOGUE ? 2 : 1>(move, move.bytes, lane, call.given, call.output, position);
}

// Only the numbers of operands that the program has, the bits of OPERAND_COUNTS, are compiled.
template <int N = 1> __device__ void move_aligned(const Move& move, int lane) {
  constexpr unsigned HIGHER = OPERAND_COUNTS >> N >> 1;
  if constexpr (OPERAND_COUNTS >> N & 1)
    if (!HIGHER || move.operands == N) return move_rows<N>(move, lane);
  if constexpr (HIGHER != 0) move_aligned<N + 1>(move, lane);
}

// The flags of a beat, one in each lane. They leave together, since a release takes as long as a whole task.
struct Signals {
  unsigned flag_and_peer = 0;
  int count = 0, taken = 0;

  __device__ void send(const Warp& warp) {
    warp.signal(flag_and_peer / 32, count, flag_and_peer % 32);
    count = taken = 0;
  }
  // Those of a task's first lanes.
  __device__ void add(const Warp& warp, unsigned flag, int its_count, int peer, int lanes) {
    if (taken + lanes > 32) send(warp);
    const u64 moved = of_lane((u64)its_count << 32 | flag * 32 + peer, warp.lane - taken);
    if (warp.lane >= taken) flag_and_peer = moved, count = moved >> 32;
    taken += lanes;
  }
};

__device__ bool run(const Warp& warp, const Task& task, const Port& port, int turn, int turns, Signals& signals) {
  const Call& call = warp.call;
  const int owner = port.owner, peer = port.peer, cells = port.cells;
  const bool reads = warp.lane < task.operands, is_port = warp.lane < task.ports;
  Move move = {nullptr, (int)task.operands, (int)task.ports, 0, (int)task.divisor, __ballot_sync(ALL, port.reused), (int)port.halvings};
  i64 round_start, from;
  locate(call, task, turn, round_start, from, move.bytes);
  if (WIRE && port.is_narrow) move.form = port.area == INPUT || port.area == OUTPUT ? ROUNDED : PACKED;
  const auto stored = [&](i64 bytes) { return WIRE && move.form == PACKED ? (bytes + ROW_BYTES - 1) / ROW_BYTES * PACKED_BYTES : bytes; };
  if (NETWORK && port.area == MESSAGE) {
    move.at = call.stage.messages + (turn + cells) % call.stage.cells * call.stage.cell_bytes + port.offset + stored(from - round_start);
  } else if (port.area != BUFFER) {
    move.at = port.area == INPUT ? call.input : call.output;
    if (DIRECT && owner != call.rank) move.at = port.area == INPUT ? call.peer[owner].input : call.peer[owner].output;
    move.at += port.offset * call.unit_bytes + from;
  } else if (is_port && owner != NOBODY) {
    move.at = call.peer[owner].shared + warp.buffers() + port.offset + (unsigned)turn % cells * task.cell_rows * ROW_BYTES;
  }

  // An operand waits for its data, and a target for its cell to have been read.
  if (!warp.await(port.awaits, !port.awaits ? 0 : reads ? turn + 1 : turn + 1 - cells, peer)) return false;
  warp.pace(owner, true, (reads && port.area == INPUT) * move.bytes);
  warp.pace(peer, false, (is_port && !reads) * stored(move.bytes));
  if (!__any_sync(ALL, ((u64)move.at | move.bytes) % 16 || move.form || (EPILOGUE && move.divisor))) move_aligned(move, warp.lane);
  else move_otherwise(call, move, from, warp.lane);
  // No flag is set that nobody waits for, so none can arrive after the call.
  signals.add(warp, port.signals, port.signals != 0 && (!reads || turn + cells < turns) ? turn + 1 : 0, peer, task.ports);
  return true;
}

// A warp's tasks are listed by step. In beat b, each takes its turn b - step, if it has one.
__device__ bool run_all(const Warp& warp, unsigned first, Fetched next) {
  const int turns = warp.call.slices * warp.call.rounds;
  const int first_beat = NETWORK ? warp.call.stage.first_beat : 0;
  int first_step = next.task().step;
  while (NETWORK && first_step != NO_STEP && first_step + turns <= first_beat) {
    first = next.task().next, first_step = next.task().next_step;
    next = fetch(warp.call, first, warp.lane);
  }
  Signals signals;
#pragma unroll 1
  for (int beat = max(first_step, first_beat); first_step != NO_STEP && (!NETWORK || beat < warp.call.stage.end_beat);) {
    const Task task = next.task();
    const Port port = warp.lane < task.ports ? next.port : Port{};
    const int turn = beat - task.step;
    if (turn == turns - 1) first = task.next, first_step = task.next_step;
    const bool goes_on = task.next_step != NO_STEP && task.next_step <= beat;
    if (!goes_on) beat = max(beat + 1, first_step);
    next = fetch(warp.call, goes_on ? task.next : first, warp.lane);
    if (!run(warp, task, port, turn, turns, signals)) return false;
    if (!goes_on) signals.send(warp);
  }
  return true;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) fused(const __grid_constant__ Call call) {
  // The shuffle shows the compiler that a warp never diverges on its number.
  const unsigned in_block = __shfl_sync(ALL, threadIdx.x / 32, 0), number = in_block * gridDim.x + blockIdx.x;
  Warp warp = {call, (int)(threadIdx.x % 32)};
  const Fetched first = fetch(call, number < call.warps ? number : 0, warp.lane);
  warp.prepare();
  if (!warp.begin()) return;
  const bool done = number >= call.warps || run_all(warp, number, first);
  if (DIRECT && (!NETWORK || call.stage.is_last)) warp.end(done);
}
