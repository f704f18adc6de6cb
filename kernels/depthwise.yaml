# seer's depthwise kernels (depthwise.cu) beside seer's pick of cuDNN, in channels-last fp16.
# seer/rewrites/direct.py turns the settings into launches, and has the defaults.
sizes:
  - {direction: [fwd, dgrad, wgrad], ndim: 1, n: 16, c: 384, size: 2000, r: [7, 31], stride: 1, m: 1}
  - {direction: [fwd, dgrad, wgrad], ndim: 2, n: 40, c: 128, size: [20, 52], r: [3, 5, 7], stride: [1, 2], m: 1}
  - {direction: [fwd, dgrad, wgrad], ndim: 2, n: 40, c: 96, size: 52, r: [3, 7], stride: 2, m: 2}
  - {direction: [fwd, dgrad, wgrad], ndim: 3, n: 2, c: 48, size: 56, r: 3, stride: [1, 2], m: 1}
let:
  x_count: n * c * size ** ndim
  w_count: m * c * r ** ndim
  y_count: n * m * c * ceil(size / stride) ** ndim

# A pass reads two of x, w and y, in that order, and writes the third.
dtype: float16
inputs:
  first: ["w_count if direction == 'dgrad' else x_count"]
  second: ["w_count if direction == 'fwd' else y_count"]
outputs:
  result: ["y_count if direction == 'fwd' else x_count if direction == 'dgrad' else w_count"]
reference: cudnn

variants:
  direct:
    prepare: depthwise.py:direct
    settings:
      channels: [2, 4, 8]
      tile_height: [1, 2]
      tile_width: [4, 8]
      unrolled: [0, 1]
      threads: [128, 256]
      blocks: [768, 4096]
    where:
      - channels * tile_height * tile_width <= 64
      - direction != 'wgrad' or channels * r ** (min(ndim, 2) if unrolled else 1) <= 100
  cudnn: {prepare: "depthwise.py:cudnn", library: true}
