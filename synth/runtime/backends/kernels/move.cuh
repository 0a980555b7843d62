// One warp's move from any operands to any targets, at any alignment, with narrow wires and epilogues.
//
// `Ports` has `operands`, `ports`, `divisor`, and by [] a `Location`, for which the whole warp asks. Up to `bytes`
// are moved, which begin at byte `position` of the block.

enum Form { AS_IT_IS, ROUNDED, PACKED };  // the last two are for values that cross a narrow wire somewhere
struct Location {
  char* at;
  int halvings, form;
};

template <int R, class Ports> __device__ __forceinline__ void gather(const Ports& ports, int from, int end, int lane, Vector (&vector)[R]) {
  Total total[R] = {};
#pragma unroll 1
  for (int port = 0; port < ports.operands; port++) {
    const Location location = ports[port];
#if WIRE
    Packed packed[R] = {};
#endif
#pragma unroll
    for (int row = 0; row < R; row++) {
      const int start = from + row * ROW_BYTES, at = start + lane * 16;
      vector[row] = location.form != PACKED && at < end ? load_some(location.at + at, end - at) : Vector{};
#if WIRE
      if (location.form == PACKED && start < end) packed[row] = load_packed(location.at + start / ROW_BYTES * PACKED_BYTES, lane);
#endif
    }
#pragma unroll
    for (int row = 0; row < R; row++) {
#if WIRE
      if (location.form) vector[row] = unpack(location.form == PACKED ? packed[row] : pack(vector[row]));
#endif
      total[row].take(vector[row], port == 0, location.halvings);
    }
  }
#pragma unroll
  for (int row = 0; row < R; row++)
    if (ports.operands > 1) vector[row] = total[row].result(ports.divisor);
}

template <int R, class Ports> __device__ __forceinline__ void scatter(const Ports& ports, int from, int end, int lane, Vector (&vector)[R]) {
#pragma unroll 1
  for (int port = ports.operands; port < ports.ports; port++) {
    const Location location = ports[port];
#pragma unroll
    for (int row = 0; row < R; row++) {
      const int start = from + row * ROW_BYTES, at = start + lane * 16;
      if (!location.at || start >= end) continue;
#if WIRE
      if (location.form == PACKED) store_packed(location.at + start / ROW_BYTES * PACKED_BYTES, lane, pack(vector[row]));
      if (location.form == ROUNDED) vector[row] = unpack(pack(vector[row]));
#endif
      if (location.form != PACKED && at < end) store_some(location.at + at, end - at, vector[row]);
    }
  }
}

#if EPILOGUE
// A line with a mean takes two passes. Between them its sums wait in this rank's `output`.
template <int R, class Ports>
__device__ __forceinline__ void finish_line(const Ports& ports, int first, int end, int lane, const Arguments& given, char* output, i64 position) {
  Vector vector[R];
  Operands operands[R];
  float rows = 0;
#pragma unroll 1
  for (int from = first; from < end && HAS_MEAN; from += R * ROW_BYTES) {
    const int at = from + lane * 16;
#pragma unroll
    for (int row = 0; row < R; row++) operands[row].template load<false>(given, position + at + row * ROW_BYTES, end - at - row * ROW_BYTES);
    gather(ports, from, end, lane, vector);
#pragma unroll
    for (int row = 0; row < R; row++) {
      if (operands[row].bytes) store_some(output + operands[row].at, operands[row].bytes, vector[row]);
      const float sum = operands[row].sum(given, vector[row]);
      if (((from - first) / ROW_BYTES + row) % 32 == lane) rows = add(rows, sum);
    }
  }
  float scalar[SCALARS + 1];
  find_scalars(HAS_MEAN ? mean_of_line(rows) : 0, given.number, scalar);
#pragma unroll 1
  for (int from = first; from < end; from += R * ROW_BYTES) {
    const int at = from + lane * 16;
#pragma unroll
    for (int row = 0; row < R; row++) {
      operands[row].template load<false>(given, position + at + row * ROW_BYTES, end - at - row * ROW_BYTES);
      if (HAS_MEAN) vector[row] = operands[row].bytes ? load_some(output + operands[row].at, operands[row].bytes) : Vector{};
    }
    if (!HAS_MEAN) gather(ports, from, end, lane, vector);
#pragma unroll
    for (int row = 0; row < R; row++) operands[row].template finish<false>(given, vector[row], scalar);
    scatter(ports, from, end, lane, vector);
  }
}
#endif

// Each lane keeps R loads in flight. A target may be an operand too, since a lane reads before it writes.
template <int R, class Ports>
__device__ __forceinline__ void move_any(const Ports& ports, int bytes, int lane, const Arguments& given, char* output, i64 position) {
#if EPILOGUE
  for (int first = 0, line = LINE_BYTES ? LINE_BYTES : bytes; ports.divisor && first < bytes; first += line)
    finish_line<R>(ports, first, first + line, lane, given, output, position);
  if (ports.divisor) return;
#endif
#pragma unroll 1
  for (int from = 0; from < bytes; from += R * ROW_BYTES) {
    Vector vector[R];
    gather(ports, from, bytes, lane, vector);
    scatter(ports, from, bytes, lane, vector);
  }
}
