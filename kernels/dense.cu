// What a step of a small dense network needs between the products of matmul.cu.
//
// The hidden layer has tanh, and the loss is the batch's summed cross-entropy of a softmax.

#define FOR_EACH(at, count) \
    for (int at = blockIdx.x * blockDim.x + threadIdx.x; at < (count); at += gridDim.x * blockDim.x)

extern "C" __global__ void activate(float* h, const float* b1, int batch, int hidden) {
    FOR_EACH(at, batch * hidden) h[at] = tanhf(h[at] + b1[at % hidden]);
}

// From the scores without their bias to the probabilities p, and the loss's gradient dz.
extern "C" __global__ void softmax(float* p, float* dz, const float* b2, const int* labels,
                                   int batch, int classes) {
    FOR_EACH(sample, batch) {
        float* row = p + sample * classes;
        float largest = row[0] + b2[0], total = 0;
        for (int i = 1; i < classes; ++i) largest = fmaxf(largest, row[i] + b2[i]);
        for (int i = 0; i < classes; ++i) total += expf(row[i] + b2[i] - largest);
        for (int i = 0; i < classes; ++i) {
            row[i] = expf(row[i] + b2[i] - largest) / total;
            dz[sample * classes + i] = row[i] - (i == labels[sample]);
        }
    }
}

extern "C" __global__ void deactivate(float* dh, const float* h, int batch, int hidden) {
    FOR_EACH(at, batch * hidden) dh[at] *= 1 - h[at] * h[at];
}

// Both biases' gradients, which are the column sums of dh and dz. A block takes one at a time.
extern "C" __global__ void bias_gradients(const float* dh, const float* dz, float* db1, float* db2,
                                          int batch, int hidden, int classes) {
    __shared__ float sums[THREADS];
    for (int unit = blockIdx.x; unit < hidden + classes; unit += gridDim.x) {
        const bool first = unit < hidden;
        const float* column = first ? dh + unit : dz + unit - hidden;
        float sum = 0;
        for (int sample = threadIdx.x; sample < batch; sample += THREADS) {
            sum += column[sample * (first ? hidden : classes)];
        }
        sums[threadIdx.x] = sum;
        for (int half = THREADS / 2; half > 0; half /= 2) {
            __syncthreads();
            if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
        }
        if (threadIdx.x == 0) (first ? db1[unit] : db2[unit - hidden]) = sums[0];
    }
}
