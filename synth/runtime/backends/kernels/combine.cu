// All combines of one step in one launch: unpack and reduce what has arrived, and pack what leaves next.
// nccl/launch.py defines THREADS, WARP_BYTES and OFFSET_BITS.

// Each row ends where the next begins. `operand` and `target` index the addresses that follow the rows.
struct Row { i64 tile, length, position, divisor, operand, target; };

// A warp's part of a row, which begins at its byte `from`.
struct Addresses {
  const i64 *operand, *target;
  char *input, *output, *scratch;
  i64 from;
  int operands, ports, divisor;

  __device__ Location operator[](int port) const {
    const i64 address = port < operands ? operand[port] : target[port - operands], area = address >> OFFSET_BITS & 3;
    const int form = WIRE ? address >> (OFFSET_BITS + 2) & 3 : AS_IT_IS;
    char* start = (area == 0 ? input : area == 1 ? output : scratch) + (address & ((1LL << OFFSET_BITS) - 1)) * sizeof(Stored);
    return {start + (form == PACKED ? from / ROW_BYTES * PACKED_BYTES : from), (int)(address >> (OFFSET_BITS + 4)), form};
  }
};

// One block per tile of rows `first` to `last - 1`. `progress` is host memory. There the watchdog reads that the
// stream moves and that it goes on to step `next`, and writes that NCCL has been aborted.
extern "C" __global__ void __launch_bounds__(THREADS) combine(
    const Row* rows, const i64* addresses, i64 first, i64 last, i64 next, char* input, char* output, char* scratch,
    i64 scratch_bytes, volatile i64* progress, unsigned* ended, const Spoiling spoiling, const __grid_constant__ Arguments given) {
  const bool is_aborted = blockIdx.x == 0 && threadIdx.x == 0 && progress[2];
  if (blockIdx.x == 0 && threadIdx.x == 0) progress[0] = next, progress[1] = clock64();

  if (first < last) {
    const i64 tile = rows[first].tile + blockIdx.x;
    while (last - first > 1) (rows[(first + last) / 2].tile <= tile ? first : last) = (first + last) / 2;
    const Row* row = rows + first;
    const i64 from = ((tile - row->tile) * (THREADS / 32) + threadIdx.x / 32) * WARP_BYTES;
    const int operands = row[1].operand - row->operand, ports = operands + row[1].target - row->target;
    const Addresses moved = {addresses + row->operand, addresses + row->target, input, output, scratch, from, operands, ports, (int)row->divisor};
    const int bytes = min(row->length * (i64)sizeof(Stored) - from, (i64)WARP_BYTES);
    move_any<2>(moved, bytes, threadIdx.x % 32, given, output, row->position * sizeof(Stored) + from);
  }

  // Aborted kernels of NCCL simply return. The last block then spoils all that later steps could send or keep.
  const unsigned ABORTED = 1u << 31;
  unsigned count = 0;
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    count = 1 + ABORTED * is_aborted;
    count += atomicAdd(ended, count);
    if (count % ABORTED == gridDim.x) *ended = 0;
  }
  if (!__syncthreads_or(count == ABORTED + gridDim.x)) return;
  __threadfence();
  spoil(output, spoiling, threadIdx.x, THREADS);
  spoil(scratch, {scratch_bytes}, threadIdx.x, THREADS);
}
