// One pass of a depthwise convolution of channels-last tensors. All sums are in float32, and no
// kernel uses atomics. seer/rewrites/direct.py chooses the launches and defines these macros:
//
//   PASS, TYPE           FWD, DGRAD or WGRAD, and the type of all tensors
//   CHANNELS             how many neighbouring channels of x a thread takes, which are a vector
//   MULTIPLIER           how many channels of y each channel of x has
//   DEPTH, HEIGHT, WIDTH the template arguments of each Axis
//   DILATED              whether any axis has a dilation
//   THREADS, VECTORS     the most threads of a block, and the most vectors that it takes
//   UNROLLED             whether a thread's loop over the filter's rows is unrolled. In WGRAD the
//                        rows otherwise go to different threads.
//
// A thread keeps a tile of positions in registers, so that it loads and converts each row of the
// operand once for all taps. threadIdx.x counts vectors, and threadIdx.y tiles.

#include "numbers.cuh"

#define FWD 0
#define DGRAD 1
#define WGRAD 2
#define UNROLL _Pragma("unroll")

constexpr int MIN_BLOCKS = THREADS < 384 ? 384 / THREADS : 1;  // On each SM.
constexpr int Y_CHANNELS = CHANNELS * MULTIPLIER;

constexpr __device__ int alignment(int bytes) { return bytes % 16 ? bytes & -bytes : 16; }

template <class T, int N, bool IN_PAIRS = sizeof(T) == 2 && N % 2 == 0>
struct alignas(alignment(N * sizeof(T))) Vector {
  T items[N];
  __device__ float operator[](int i) const { return widen(items[i]); }
  __device__ void set(const float (&values)[N]) {
    UNROLL for (int i = 0; i < N; ++i) narrow(values[i], items[i]);
  }
};

// Whole words spare the compiler from moving each half into a register of its own.
template <class T, int N>
struct alignas(alignment(N * sizeof(T))) Vector<T, N, true> {
  unsigned pairs[N / 2];
  __device__ float operator[](int i) const {
    return widen(T{(unsigned short)(pairs[i / 2] >> i % 2 * 16)});
  }
  __device__ void set(const float (&values)[N]) {
    UNROLL for (int i = 0; i < N; i += 2) pairs[i / 2] = narrow_pair<T>(values[i], values[i + 1]);
  }
};

struct Extent { int x, y, pad, dilation, tiles; };

// `_Job` in seer/plans/direct_plans.py has the same fields.
struct Job {
  Vector<TYPE, CHANNELS>* x;
  TYPE* w;
  Vector<TYPE, Y_CHANNELS>* y;
  const TYPE* bias;  // It may be null.
  float* partials;   // chunks x taps x Y_CHANNELS x vectors.
  Extent depth, height, width;
  int vectors, tiles, chunks;  // The tiles are those of all samples.
};

// A tile has positions of y, or in DGRAD of x. They are a dilation apart, and so are the SPAN
// positions of the other tensor that they meet. In DGRAD, PHASE is the padding modulo the stride,
// TILE is a multiple of the stride, and a strided axis has no dilation.
template <int TAPS_, int STRIDE_, int PHASE, int TILE_>
struct Axis {
  static constexpr int TAPS = TAPS_, STRIDE = STRIDE_, TILE = TILE_;
  static constexpr int LEAD = (TAPS - 1 - PHASE) / STRIDE;
  static constexpr int SPAN =
      PASS == DGRAD ? LEAD + (TILE - 1 + PHASE) / STRIDE + 1 : (TILE - 1) * STRIDE + TAPS;

  // Return the tap that joins position i of the span to j of the tile. It may not exist.
  static constexpr __device__ int tap(int i, int j) {
    return PASS == DGRAD ? j + PHASE - (i - LEAD) * STRIDE : i - j * STRIDE;
  }

  // Return the position of the span that a tap joins to j of the tile, or -1.
  static constexpr __device__ int source(int tap, int j) {
    if (PASS != DGRAD) return j * STRIDE + tap;
    return (j + PHASE - tap) % STRIDE ? -1 : (j + PHASE - tap) / STRIDE + LEAD;
  }

  int step, tile_start, span_start, tile_size, span_size;  // The sizes are the tensors'.
  int repeated = 0;  // How many of the tile's first positions belong to the tile before it.

  // Take this axis's part off a tile's number.
  __device__ Axis(const Extent& extent, unsigned& number) {
    const unsigned tile = number % extent.tiles;
    number /= extent.tiles;
    step = DILATED ? extent.dilation : 1;
    tile_start = TILE == 1 ? tile : tile / step * step * TILE + tile % step;
    tile_size = PASS == DGRAD ? extent.x : extent.y;
    span_size = PASS == DGRAD ? extent.y : extent.x;
    if (PASS == WGRAD && TILE > 1 && in_tile(TILE - 1) >= tile_size) {
      // A zero gradient beyond the edge would carry a NaN of x to further taps. So the last tile
      // moves back, for which the tensor has room, and its zeros are at positions that exist.
      repeated = (in_tile(TILE - 1) - tile_size) / step + 1;
      tile_start -= repeated * step;
    }
    span_start = PASS == DGRAD ? (tile_start + extent.pad) / STRIDE - LEAD * step
                               : tile_start * STRIDE - extent.pad;
  }

  __device__ int in_tile(int j) const { return tile_start + j * step; }
  __device__ int in_span(int i) const { return span_start + i * step; }
  __device__ bool tile_has(int j) const {
    return PASS == WGRAD ? j >= repeated : in_tile(j) < tile_size;
  }
  __device__ bool span_has(int i) const { return unsigned(in_span(i)) < unsigned(span_size); }
};

using Depth = Axis<DEPTH>;
using Height = Axis<HEIGHT>;
using Width = Axis<WIDTH>;
constexpr int TAPS = Depth::TAPS * Height::TAPS * Width::TAPS;

// One thread's tile. It is one position deep, whatever TILE says of the depth.
struct Tile {
  unsigned sample;
  Width w;
  Height h;
  Depth d;
  int vector, vectors, pitch;

  __device__ Tile(const Job& job, unsigned number, int vector)
      : sample(number), w(job.width, sample), h(job.height, sample), d(job.depth, sample),
        vector(vector), vectors(job.vectors), pitch(w.step * vectors) {}

  // Return the index of the first vector in a row of the tile, or of the span.
  __device__ long long tile_row(int j) const {
    const unsigned row = (sample * d.tile_size + d.tile_start) * h.tile_size + h.in_tile(j);
    return int(row * w.tile_size + w.tile_start) * (long long)vectors + vector;
  }
  __device__ long long span_row(int plane, int i) const {
    const unsigned row = (sample * d.span_size + d.in_span(plane)) * h.span_size + h.in_span(i);
    return int(row * w.span_size + w.span_start) * (long long)vectors + vector;
  }

  // Return the address of a row's i-th vector. Left alone, the compiler would derive it anew from
  // the tensor's start, in ten instructions.
  template <class T>
  __device__ T* at(T* row, int i) const {
#ifdef __CUDA_ARCH__
    unsigned long long address = __cvta_generic_to_global(row);
    asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(address) : "r"(pitch), "r"(int(i * sizeof(T))));
    return (T*)__cvta_global_to_generic(address);
#else
    return row + (long long)pitch * i;
#endif
  }

  template <class T, int N>
  __device__ void load(const Vector<T, N>* row, int i, bool exists, float (&values)[N]) const {
    Vector<T, N> loaded = {};
    const auto address = at(row, i);
    if (exists) loaded = *address;
    UNROLL for (int c = 0; c < N; ++c) values[c] = loaded[c];
  }
};

__device__ inline int thread_number() {
  return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}

#if PASS != WGRAD

// A thread reads its weights of one tap in parts, which lie so that the banks do not conflict.
constexpr int PART = alignment(4 * Y_CHANNELS) / 4, PARTS = Y_CHANNELS / PART;
using Weights = Vector<float, PART>[TAPS][PARTS * VECTORS + 1];

// Transpose the filters of this block's channels. Each thread has several loads in flight.
__device__ inline void stage_weights(const Job& job, Weights& weights) {
  constexpr int BATCH = 8;
  const int first = blockIdx.x * blockDim.x, threads = blockDim.x * blockDim.y;
  const int left = job.vectors - first;
  const unsigned count = (left < blockDim.x ? left : blockDim.x) * Y_CHANNELS * TAPS;
  const TYPE* filters = job.w + first * Y_CHANNELS * TAPS;
  _Pragma("unroll 1") for (unsigned start = thread_number(); start < count;) {
    TYPE loaded[BATCH] = {};
    UNROLL for (int i = 0; i < BATCH; ++i) {
      if (start + i * threads < count) loaded[i] = filters[start + i * threads];
    }
    UNROLL for (int i = 0; i < BATCH; ++i, start += threads) {
      const unsigned channel = start / TAPS, part = channel % Y_CHANNELS / PART;
      if (start >= count) continue;
      weights[start % TAPS][part * VECTORS + channel / Y_CHANNELS].items[channel % PART] =
          widen(loaded[i]);
    }
  }
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) depthwise(const Job job) {
  constexpr int READ = PASS == FWD ? CHANNELS : Y_CHANNELS;
  constexpr int WRITTEN = PASS == FWD ? Y_CHANNELS : CHANNELS;
  constexpr int ROWS_AT_ONCE = UNROLLED ? Height::SPAN : 1;
#if PASS == FWD
  const auto operand = job.x;
  const auto result = job.y;
#else
  const auto operand = job.y;
  const auto result = job.x;
#endif
  __shared__ Weights weights;
  stage_weights(job, weights);
  const int vector = blockIdx.x * blockDim.x + threadIdx.x;
  if (vector >= job.vectors) return;

  for (unsigned number = blockIdx.y * blockDim.y + threadIdx.y; number < job.tiles;
       number += gridDim.y * blockDim.y) {
    const Tile tile(job, number, vector);
    float sums[Height::TILE][Width::TILE][WRITTEN];
    UNROLL for (int c = 0; c < WRITTEN; ++c) {
      const float bias = PASS == FWD && job.bias ? widen(job.bias[vector * WRITTEN + c]) : 0;
      UNROLL for (auto& row : sums) UNROLL for (auto& sum : row) sum[c] = bias;
    }

    _Pragma("unroll 1") for (int plane = 0; plane < Depth::SPAN; ++plane) {
      // Tiles start at every depth, and not just at the multiples of a stride.
      const int phase = PASS == DGRAD ? (tile.d.tile_start + job.depth.pad) % Depth::STRIDE : 0;
      const int t = Depth::tap(plane, phase);
      if (unsigned(t) >= Depth::TAPS || !tile.d.span_has(plane)) continue;
#pragma unroll ROWS_AT_ONCE
      for (int row = 0; row < Height::SPAN; ++row) {
        const bool exists = tile.h.span_has(row);
        if (!UNROLLED && !exists) continue;
        const auto start = operand + tile.span_row(plane, row);
        float values[Width::SPAN][READ];
        UNROLL for (int i = 0; i < Width::SPAN; ++i) {
          tile.load(start, i, exists && tile.w.span_has(i), values[i]);
        }
        UNROLL for (int line = 0; line < Height::TILE; ++line) {
          const int r = Height::tap(row, line);
          if (unsigned(r) >= Height::TAPS) continue;
          UNROLL for (int s = 0; s < Width::TAPS; ++s) {
            const auto& of_tap = weights[(t * Height::TAPS + r) * Width::TAPS + s];
            Vector<float, PART> parts[PARTS];
            UNROLL for (int i = 0; i < PARTS; ++i) parts[i] = of_tap[i * VECTORS + threadIdx.x];
            UNROLL for (int j = 0; j < Width::TILE; ++j) {
              const int i = Width::source(s, j);
              if (i < 0) continue;
              UNROLL for (int k = 0; k < Y_CHANNELS; ++k) {
                sums[line][j][k * WRITTEN / Y_CHANNELS] +=
                    values[i][k * READ / Y_CHANNELS] * parts[k / PART].items[k % PART];
              }
            }
          }
        }
      }
    }

    UNROLL for (int line = 0; line < Height::TILE; ++line) {
      const auto start = result + tile.tile_row(line);
      UNROLL for (int j = 0; j < Width::TILE; ++j) {
        Vector<TYPE, WRITTEN> rounded;
        rounded.set(sums[line][j]);
        if (tile.h.tile_has(line) && tile.w.tile_has(j)) *tile.at(start, j) = rounded;
      }
    }
  }
}

#else

constexpr int ROWS = UNROLLED ? Height::TAPS : 1;  // Of the filter, in each thread.
constexpr int SUMS = ROWS * Width::TAPS * Y_CHANNELS;

// Add the sums up over threadIdx.y, a few at a time, and write them as this block's partial sums.
__device__ inline void write_partials(const Job& job, const float (&sums)[SUMS], int slice, int t) {
  constexpr int BATCH = SUMS < 4096 / THREADS ? SUMS : 4096 / THREADS;
  __shared__ float shared[BATCH][THREADS + 1];
  const int column = threadIdx.x, vector = slice * blockDim.x + column;
  const int tap = (t * Height::TAPS + threadIdx.z) * Width::TAPS;
  float* partials = job.partials + (blockIdx.y * TAPS + tap) * Y_CHANNELS * (long long)job.vectors;
  UNROLL for (int start = 0; start < SUMS; start += BATCH) {
    UNROLL for (int i = 0; i < BATCH; ++i) {
      if (start + i < SUMS) shared[i][thread_number()] = sums[start + i];
    }
    __syncthreads();
    _Pragma("unroll 1") for (int i = threadIdx.y; i < BATCH && start + i < SUMS; i += blockDim.y) {
      const float* first = &shared[i][threadIdx.z * blockDim.y * blockDim.x + column];
      float total = 0;
      _Pragma("unroll 4") for (int y = 0; y < blockDim.y; ++y) total += first[y * blockDim.x];
      if (vector < job.vectors) partials[(start + i) * job.vectors + vector] = total;
    }
    __syncthreads();
  }
}

// blockIdx.x counts the filter's depth and the slices of the vectors, and blockIdx.y the chunks.
extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) depthwise(const Job job) {
  const int t = blockIdx.x % Depth::TAPS, slice = blockIdx.x / Depth::TAPS;
  const int vector = slice * blockDim.x + threadIdx.x, first_row = UNROLLED ? 0 : threadIdx.z;
  float sums[SUMS] = {};
  for (unsigned number = blockIdx.y * blockDim.y + threadIdx.y;
       number < job.tiles && vector < job.vectors; number += gridDim.y * blockDim.y) {
    const Tile tile(job, number, vector);
    if (!tile.d.span_has(t)) continue;
    float gradients[Height::TILE][Width::TILE][Y_CHANNELS];
    UNROLL for (int line = 0; line < Height::TILE; ++line) {
      const auto start = job.y + tile.tile_row(line);
      UNROLL for (int j = 0; j < Width::TILE; ++j) {
        tile.load(start, j, tile.h.tile_has(line) && tile.w.tile_has(j), gradients[line][j]);
      }
    }
    UNROLL for (int row = 0; row < (Height::TILE - 1) * Height::STRIDE + ROWS; ++row) {
      const auto start = job.x + tile.span_row(t, first_row + row);
      float values[Width::SPAN][CHANNELS];
      UNROLL for (int i = 0; i < Width::SPAN; ++i) {
        tile.load(start, i, tile.h.span_has(first_row + row) && tile.w.span_has(i), values[i]);
      }
      UNROLL for (int line = 0; line < Height::TILE; ++line) {
        const int r = Height::tap(row, line);
        if (unsigned(r) >= ROWS) continue;
        UNROLL for (int j = 0; j < Width::TILE; ++j) {
          UNROLL for (int s = 0; s < Width::TAPS; ++s) {
            UNROLL for (int k = 0; k < Y_CHANNELS; ++k) {
              sums[(r * Width::TAPS + s) * Y_CHANNELS + k] +=
                  gradients[line][j][k] * values[Width::source(s, j)][k / MULTIPLIER];
            }
          }
        }
      }
    }
  }
  write_partials(job, sums, slice, t);
}

// threadIdx.x counts the weights, in the order of the partial sums, and threadIdx.y the chunks.
extern "C" __global__ void __launch_bounds__(256) add_partials(const Job job) {
  __shared__ float shared[256];
  const int count = TAPS * Y_CHANNELS * job.vectors, i = blockIdx.x * blockDim.x + threadIdx.x;
  float total = 0;
  _Pragma("unroll 8") for (int chunk = threadIdx.y; chunk < job.chunks && i < count;
                           chunk += blockDim.y) {
    total += job.partials[chunk * (long long)count + i];
  }
  shared[thread_number()] = total;
  __syncthreads();
  if (threadIdx.y || i >= count) return;
  for (int y = 1; y < blockDim.y; ++y) total += shared[y * blockDim.x + threadIdx.x];
  const int vector = i % job.vectors, k = i / job.vectors % Y_CHANNELS;
  narrow(total, job.w[(vector * Y_CHANNELS + k) * TAPS + i / job.vectors / Y_CHANNELS]);
}

#endif
