// The kernel for programs that need no flags: a warp runs one chunk's instructions as straight-line code, with
// its values in registers. lowering/unrolled.py writes the two functions below, and defines CHUNKS, SLICES,
// CELLS, ROWS and TEAM. ALIGNED says that all arrays and blocks are so to 16 bytes, and USHER that each block has a
// spare warp. Where an epilogue takes a mean, TEAM warps share each line.
//
// Data crosses between ranks in their arrays or in the LL protocol, where it carries its own flag: each 8 bytes
// hold 4 of data and the call's tag. A row then takes a cell of 1,024 bytes, in two halves so that each access
// is contiguous.

struct Chunk {
  double start, end;  // as fractions of one slice of its block
  i64 units, input;   // the block's length, and its offset in this rank's input or -1
};
struct Rows { Vector row[ROWS]; };
struct Tile;
__device__ __forceinline__ Chunk chunk_of(int number);
__device__ __forceinline__ bool run(int chunk, const Tile& tile, const Rows& given);

template <int HALVINGS, int... MORE, class... More>
__device__ __forceinline__ Rows combine(int divisor, const Rows& first, const More&... more) {
  Rows rows;
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    Total total;
    total.take(first.row[row], true, HALVINGS);
    (total.take(more.row[row], false, MORE), ...);
    rows.row[row] = total.result(divisor);
  }
  return rows;
}

// One lane's part of ROWS rows, which begins `at` a byte of the block and has `left` bytes up to the chunk's end.
struct Tile {
  const Warp& warp;
  i64 at, left, cells;
  unsigned team, turn;  // for a mean: the number of the warps that share a line, and how many lines they have done

  __device__ i64 stride() const { return (i64)warp.call.warps * ROWS * ROW_BYTES; }

  __device__ __forceinline__ Rows load(const char* array, i64 offset) const {
    const char* from = array + offset * warp.call.unit_bytes + at;
    Rows rows = {};
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      if (left <= row * ROW_BYTES) continue;
      if (ALIGNED) rows.row[row].bits = load_data(from + row * ROW_BYTES, false);
      else rows.row[row] = load_some(from + row * ROW_BYTES, min(left - row * ROW_BYTES, 16LL));
    }
    return rows;
  }
  __device__ __forceinline__ void store(char* array, i64 offset, const Rows& rows) const {
    char* to = array + offset * warp.call.unit_bytes + at;
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      if (left <= row * ROW_BYTES) continue;
      if (ALIGNED) store_data(to + row * ROW_BYTES, rows.row[row].bits, false);
      else store_some(to + row * ROW_BYTES, min(left - row * ROW_BYTES, 16LL), rows.row[row]);
    }
  }

  template <int N> __device__ __forceinline__ void send(const int (&peer)[N], const int (&cell)[N], const Rows& rows) const {
    if (left <= 0) return;
    const uint4 bits = rows.row[0].bits;
    const u64 tag = (u64)warp.tag() << 32;
#pragma unroll
    for (int i = 0; i < N; i++) {
      char* to = warp.call.peer[peer[i]].shared + warp.words() + cells + cell[i] * 2 * ROW_BYTES;
      store_pair(to, tag | bits.x, tag | bits.y), store_pair(to + ROW_BYTES, tag | bits.z, tag | bits.w);
    }
  }
  // Waits for N cells at once. Returns false to give up. A lane beyond the end takes whatever lies there.
  template <int N> __device__ __forceinline__ bool receive(int peer, const int (&cell)[N], Rows (&rows)[N]) const {
    const char* from = (char*)warp.call.mine + warp.words() + cells;
    u64 word[N][4];
    unsigned lacking;
    Spin spin;
    do {
      lacking = 0;
#pragma unroll
      for (int i = 0; i < 2 * N; i++)
        load_pair(from + (2 * cell[i / 2] + i % 2) * ROW_BYTES, word[i / 2][i % 2 * 2], word[i / 2][i % 2 * 2 + 1]);
#pragma unroll
      for (int i = 0; i < 4 * N; i++) lacking |= word[i / 4][i % 4] >> 32 ^ warp.tag();
      if (left <= 0) lacking = 0;
    } while (lacking && warp.is_patient(spin, peer));
#pragma unroll
    for (int i = 0; i < N; i++) rows[i].row[0].bits = make_uint4(word[i][0], word[i][1], word[i][2], word[i][3]);
    return !lacking;
  }

#if EPILOGUE
  struct Epilogue { Operands row[ROWS]; };

  // Ahead of the sum, so that the two are on their way together.
  __device__ __forceinline__ Epilogue fetch() const {
    Epilogue fetched;
#pragma unroll
    for (int row = 0; row < ROWS; row++) fetched.row[row].load<ALIGNED>(warp.call.given, at + row * ROW_BYTES, HAS_MEAN ? 16 : left - row * ROW_BYTES);
    return fetched;
  }

  // The warps of a team tell each other their rows' sums in tagged words. None gets more than a line ahead.
  // Words that share a sector of the cache would hold each other up, so they lie SUM_WORDS apart.
  __device__ __forceinline__ bool find_mean(const Epilogue& fetched, const Rows& rows, float& mean) const {
    const unsigned PARTS = HAS_MEAN ? LINE_BYTES / ROW_BYTES : 1, tag = warp.number() << SIGNATURE_BITS | 1 + turn % 4;
    u64* word = (u64*)((char*)warp.call.mine + warp.words() + WORD_BYTES / 2) + (2 * team + turn % 2) * PARTS * SUM_WORDS;
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      const float sum = fetched.row[row].sum(warp.call.given, rows.row[row]);
      if (warp.lane == 0) store_relaxed(word + ((u64)at / ROW_BYTES % PARTS + row) * SUM_WORDS, (u64)tag << 32 | __float_as_uint(sum));
    }
    // A warp that only reads its peers' arrays is through with them, so its farewell travels while it waits here.
    if (DIRECT && !WRITES && left <= stride()) {
#pragma unroll
      for (const Vector& row : rows.row) settle(row.bits.x | row.bits.y | row.bits.z | row.bits.w);
      warp.leave(true);
    }
    float sums = 0;
#pragma unroll
    for (unsigned first = 0; first < PARTS; first += 32) {
      u64 seen;
      for (Spin spin;;) {
        seen = load_relaxed(word + min(first + warp.lane, PARTS - 1) * SUM_WORDS);
        if (!__any_sync(ALL, seen >> 32 != tag)) break;
        if (__any_sync(ALL, !warp.is_patient(spin, warp.call.rank))) return false;
      }
      if (first + warp.lane < PARTS) sums = add(sums, __uint_as_float(seen));
    }
    mean = mean_of_line(sums);
    return true;
  }

  __device__ __forceinline__ bool finish(Epilogue& fetched, Rows& rows) const {
    float mean = 0, scalar[SCALARS + 1];
    if (HAS_MEAN && !find_mean(fetched, rows, mean)) return false;
    find_scalars(mean, warp.call.given.number, scalar);
#pragma unroll
    for (int row = 0; row < ROWS; row++) fetched.row[row].finish<ALIGNED>(warp.call.given, rows.row[row], scalar);
    return true;
  }
#endif

  // On emulated links, the traffic with a set of ranks waits for its turn on the wires.
  __device__ __forceinline__ void pace(unsigned peers, bool reads) const {
    const i64 bytes = min(left + warp.lane * 16, (i64)ROWS * ROW_BYTES) << (CELLS > 0);
    warp.pace(peers >> warp.lane & 1 ? warp.lane : warp.call.rank, reads, bytes);
  }
};

// The first use of each 64 bytes of the arguments misses the cache. Now that costs least.
__device__ void touch_arguments(const Call& call) {
  unsigned words = 0;
#pragma unroll
  for (int at = 0; at < sizeof(Call); at += 64) words |= ((const unsigned*)&call)[at / 4];
  settle(words);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) fused(const __grid_constant__ Call call) {
  Warp warp = {call, (int)(threadIdx.x % 32)};
  const unsigned number = threadIdx.x / 32 * gridDim.x + blockIdx.x;
  const unsigned piece = number % (CHUNKS * SLICES), first = number / (CHUNKS * SLICES), slice = piece / CHUNKS;
  const Chunk chunk = chunk_of(piece % CHUNKS);
  const i64 block_bytes = chunk.units * call.unit_bytes;
  const i64 low = border(chunk.start, slice, SLICES, block_bytes), high = border(chunk.end, slice, SLICES, block_bytes);
  const i64 at = low + (i64)first * ROWS * ROW_BYTES + warp.lane * 16;
  const i64 cells = (i64)(first * SLICES + slice) * CELLS * 2 * ROW_BYTES + warp.lane * 16;
  // Each piece has `call.warps` warps. The first input is on its way while the call begins.
  Tile tile = {warp, at, first < call.warps ? high - at : -ROW_BYTES, cells, first / TEAM * (CHUNKS * SLICES) + piece};
  touch_arguments(call);
  warp.prepare();
  Rows given = chunk.input < 0 ? Rows{} : tile.load(call.input, chunk.input);
  if (!warp.begin()) return;
  if (USHER && threadIdx.x >= blockDim.x - 32) warp.usher();
#pragma unroll 1
  while (tile.left + warp.lane * 16 > 0) {
    if (!run(piece % CHUNKS, tile, given)) return;
    tile.turn++, tile.at += tile.stride(), tile.left -= tile.stride(), tile.cells += (i64)call.warps * SLICES * CELLS * 2 * ROW_BYTES;
    if (chunk.input >= 0) given = tile.load(call.input, chunk.input);
  }
  if (DIRECT) warp.end(true);
}
