// Group norm of a channels-last tensor, forward and backward. All arithmetic is in float32.
//
// The tensor is `samples x rows x channels`. A block takes a chunk of one sample's rows, and each of
// its threads WIDTH neighbouring channels of every blockDim.y-th row. No kernel uses atomics.
// norms.py defines WIDTH, and the types INPUT, OUTPUT and PARAMETER.

#include "numbers.cuh"

constexpr int THREADS = 256;

template <class T>
struct alignas(sizeof(T) * WIDTH < 16 ? sizeof(T) * WIDTH : 16) Vector { T items[WIDTH]; };

// `_Job` in norms.py has the same fields.
struct Job {
  Vector<INPUT>* x;
  Vector<OUTPUT>* y;  // The output, or in the backward pass its gradient.
  Vector<INPUT>* x_gradient;
  const PARAMETER *weight, *bias;  // Either may be null.
  float* statistics;               // samples x groups x 2: the mean, and 1 over the deviation.
  float* partials;                 // samples x chunks x 2 x channels.
  float* gradient_means;           // samples x groups x 2.
  long long rows, chunk_rows;
  int channels, groups, chunks;
  float epsilon;
};

// The vectors that one thread visits, as indices into the whole tensor.
struct Walk {
  int channel;
  bool is_active;
  long long top, first, end, step, rows;

  __device__ Walk(const Job& job) {
    const int columns = job.channels / WIDTH, column = blockIdx.y * blockDim.x + threadIdx.x;
    const long long start = blockIdx.x * job.chunk_rows;
    rows = job.rows - start < job.chunk_rows ? job.rows - start : job.chunk_rows;
    is_active = column < columns;
    channel = is_active ? column * WIDTH : 0;
    top = (blockIdx.z * job.rows + start) * columns + channel / WIDTH;
    first = top + (long long)threadIdx.y * columns;
    end = is_active ? top + rows * columns : 0;
    step = (long long)blockDim.y * columns;
  }

  // The index of a channel's group among the pairs of `statistics` and `gradient_means`.
  __device__ long long pair(const Job& job, int i) const {
    return 2 * ((long long)blockIdx.z * job.groups + (channel + i) / (job.channels / job.groups));
  }

  __device__ float* partials(const Job& job) const {
    return job.partials + ((long long)blockIdx.z * job.chunks + blockIdx.x) * 2 * job.channels + channel;
  }
};

__device__ inline float weight_of(const Job& job, int channel) {
  return job.weight ? widen(job.weight[channel]) : 1.0f;
}

// Add up the values of the threads that share a column. Each of them gets the sums.
template <int COUNT>
__device__ inline void sum_rows(float (&values)[COUNT]) {
  __shared__ float shared[COUNT][THREADS];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  for (int i = 0; i < COUNT; ++i) shared[i][thread] = values[i];
  __syncthreads();
  for (int left = blockDim.y; left > 1; left = (left + 1) / 2) {
    const int half = (left + 1) / 2;
    if (threadIdx.y + half < left) {
      for (int i = 0; i < COUNT; ++i) shared[i][thread] += shared[i][thread + half * blockDim.x];
    }
    __syncthreads();
  }
  for (int i = 0; i < COUNT; ++i) values[i] = shared[i][threadIdx.x];
  __syncthreads();
}

// Write each channel's mean over a chunk, and its sum of squares about that mean.
extern "C" __global__ void __launch_bounds__(THREADS) chunk_moments(Job job) {
  const Walk walk(job);
  const Vector<INPUT> origin = job.x[walk.top];  // Sums about one of the values do not cancel.
  float sums[2 * WIDTH] = {};
#pragma unroll 4
  for (long long at = walk.first; at < walk.end; at += walk.step) {
    const Vector<INPUT> x = job.x[at];
    for (int i = 0; i < WIDTH; ++i) {
      const float distance = widen(x.items[i]) - widen(origin.items[i]);
      sums[i] += distance;
      sums[WIDTH + i] += distance * distance;
    }
  }
  sum_rows(sums);
  if (threadIdx.y || !walk.is_active) return;
  for (int i = 0; i < WIDTH; ++i) {
    const float shift = sums[i] / walk.rows, squares = sums[WIDTH + i] - shift * sums[i];
    walk.partials(job)[i] = widen(origin.items[i]) + shift;
    walk.partials(job)[job.channels + i] = squares < 0 ? 0.0f : squares;
  }
}

// The partial sums of one group of one sample, which a block of one column goes through.
struct Group {
  int size, count;
  float elements;

  __device__ Group(const Job& job) : size(job.channels / job.groups), count(size * job.chunks) {
    elements = float(job.rows) * size;
  }
  __device__ int channel(int entry) const { return blockIdx.x * size + entry % size; }
  __device__ const float* partials(const Job& job, int entry) const {
    const long long chunk = (long long)blockIdx.z * job.chunks + entry / size;
    return job.partials + chunk * 2 * job.channels + channel(entry);
  }
  __device__ float rows(const Job& job, int entry) const {
    const long long left = job.rows - entry / size * job.chunk_rows;
    return left < job.chunk_rows ? left : job.chunk_rows;
  }
  __device__ long long pair(const Job& job) const {
    return 2 * ((long long)blockIdx.z * job.groups + blockIdx.x);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) group_statistics(Job job) {
  const Group group(job);
  float sum[1] = {};
  for (int entry = threadIdx.y; entry < group.count; entry += blockDim.y) {
    sum[0] += group.rows(job, entry) * group.partials(job, entry)[0];
  }
  sum_rows(sum);
  const float mean = sum[0] / group.elements;
  sum[0] = 0;
  for (int entry = threadIdx.y; entry < group.count; entry += blockDim.y) {
    const float* partials = group.partials(job, entry);
    const float distance = partials[0] - mean;
    sum[0] += partials[job.channels] + group.rows(job, entry) * distance * distance;
  }
  sum_rows(sum);
  if (threadIdx.y) return;
  job.statistics[group.pair(job)] = mean;
  job.statistics[group.pair(job) + 1] = 1.0f / sqrtf(sum[0] / group.elements + job.epsilon);
}

extern "C" __global__ void __launch_bounds__(THREADS) normalize(Job job) {
  const Walk walk(job);
  const Vector<INPUT>* __restrict__ inputs = job.x;
  Vector<OUTPUT>* __restrict__ outputs = job.y;
  float mean[WIDTH], scale[WIDTH], bias[WIDTH];
  for (int i = 0; i < WIDTH; ++i) {
    mean[i] = job.statistics[walk.pair(job, i)];
    scale[i] = job.statistics[walk.pair(job, i) + 1] * weight_of(job, walk.channel + i);
    bias[i] = job.bias ? widen(job.bias[walk.channel + i]) : 0.0f;
  }
#pragma unroll 4
  for (long long at = walk.first; at < walk.end; at += walk.step) {
    const Vector<INPUT> x = inputs[at];
    Vector<OUTPUT> y;
    for (int i = 0; i < WIDTH; ++i) {
      narrow((widen(x.items[i]) - mean[i]) * scale[i] + bias[i], y.items[i]);
    }
    outputs[at] = y;
  }
}

// Write each channel's share, from one chunk, of the gradients of the bias and of the weight.
extern "C" __global__ void __launch_bounds__(THREADS) chunk_gradients(Job job) {
  const Walk walk(job);
  float mean[WIDTH], sums[2 * WIDTH] = {};
  for (int i = 0; i < WIDTH; ++i) mean[i] = job.statistics[walk.pair(job, i)];
#pragma unroll 2
  for (long long at = walk.first; at < walk.end; at += walk.step) {
    const Vector<INPUT> x = job.x[at];
    const Vector<OUTPUT> gradient = job.y[at];
    for (int i = 0; i < WIDTH; ++i) {
      sums[i] += widen(gradient.items[i]);
      sums[WIDTH + i] += widen(gradient.items[i]) * (widen(x.items[i]) - mean[i]);
    }
  }
  sum_rows(sums);
  if (threadIdx.y || !walk.is_active) return;
  for (int i = 0; i < WIDTH; ++i) {
    walk.partials(job)[i] = sums[i];
    walk.partials(job)[job.channels + i] = sums[WIDTH + i] * job.statistics[walk.pair(job, i) + 1];
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) group_gradients(Job job) {
  const Group group(job);
  float sums[2] = {};
  for (int entry = threadIdx.y; entry < group.count; entry += blockDim.y) {
    const float weight = weight_of(job, group.channel(entry));
    for (int i = 0; i < 2; ++i) sums[i] += weight * group.partials(job, entry)[i * job.channels];
  }
  sum_rows(sums);
  if (threadIdx.y) return;
  for (int i = 0; i < 2; ++i) job.gradient_means[group.pair(job) + i] = sums[i] / group.elements;
}

extern "C" __global__ void __launch_bounds__(THREADS) input_gradient(Job job) {
  const Walk walk(job);
  const Vector<INPUT>* __restrict__ inputs = job.x;
  const Vector<OUTPUT>* __restrict__ gradients = job.y;
  Vector<INPUT>* __restrict__ results = job.x_gradient;
  float mean[WIDTH], scale[WIDTH], offset[WIDTH], slope[WIDTH];
  for (int i = 0; i < WIDTH; ++i) {
    const long long pair = walk.pair(job, i);
    const float inverse = job.statistics[pair + 1];
    mean[i] = job.statistics[pair];
    scale[i] = inverse * weight_of(job, walk.channel + i);
    offset[i] = inverse * job.gradient_means[pair];
    slope[i] = inverse * inverse * job.gradient_means[pair + 1];
  }
#pragma unroll 2
  for (long long at = walk.first; at < walk.end; at += walk.step) {
    const Vector<INPUT> x = inputs[at];
    const Vector<OUTPUT> gradient = gradients[at];
    Vector<INPUT> result;
    for (int i = 0; i < WIDTH; ++i) {
      const float correction = offset[i] + slope[i] * (widen(x.items[i]) - mean[i]);
      narrow(scale[i] * widen(gradient.items[i]) - correction, result.items[i]);
    }
    results[at] = result;
  }
}
