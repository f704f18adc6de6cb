# A direct and an im2col convolution, beside cuDNN's algorithms.
sizes:
  - {n: 8, c: {from: 1, to: 256, times: 2 ** 0.5}, k: c, size: 28, r: 3}
  - n: [1, 2, 4, 8, 16, 32]
    c: [3, 8, 16, 32, 64, 128]
    k: [8, 16, 32, 64, 128]
    size: [7, 14, 20, 28, 40, 56]
    r: [1, 3, 5]
    sample: 200
let:
  taps: c * r * r
  positions: n * size * size
where: k * taps * positions <= 2 ** 29 or (n == 8 and size == 28 and r == 3 and c == k)
settings:
  threads: [64, 128, 256, 512, 1024]
  blocks: [64, 256, 1024, 4096]

inputs:
  x: [n, c, size, size]
  w: [k, c, r, r]
outputs:
  y: [n, k, size, size]
scratch:
  patches: [taps, positions]
  product: [k, positions]
reference: {call: "references.py:convolution", tensors: numpy}

source: convolution.cu
grid: blocks
block: threads
variants:
  direct: {kernel: "direct<{r}>"}
  im2col:
    steps:
      - kernel: im2col
      - source: matmul.cu
        kernel: shared_nn
        defines: {THREADS: threads}
        arguments: [w, patches, product, k, positions, taps]
      - kernel: regroup
  cudnn:
    prepare: libraries.py:convolution
    library: true
    settings:
      algo: [IMPLICIT_GEMM, IMPLICIT_PRECOMP_GEMM, GEMM, WINOGRAD, WINOGRAD_NONFUSED]
    where: r == 3 or (algo != 'WINOGRAD' and algo != 'WINOGRAD_NONFUSED')
