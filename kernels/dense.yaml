# The forward and backward step of a 784-hidden-10 network, built from the products of matmul.cu.
sizes:
  batch: {from: 1, to: 2048, times: 2 ** 0.25}
  hidden: [100, 200, 400]
let:
  pixels: 784
  classes: 10
settings:
  threads: [64, 128, 256, 512, 1024]
  blocks: [64, 256, 1024, 4096]

inputs:
  x: {shape: [batch, pixels], fill: [0, 1]}
  labels: {shape: batch, dtype: int32, fill: [0, classes]}
  w1: {shape: [pixels, hidden], fill: &small [-0.1, 0.1]}
  b1: {shape: hidden, fill: *small}
  w2: {shape: [hidden, classes], fill: *small}
  b2: {shape: classes, fill: *small}
outputs:
  p: [batch, classes]
  dw1: [pixels, hidden]
  db1: hidden
  dw2: [hidden, classes]
  db2: classes
scratch:
  h: [batch, hidden]
  dh: [batch, hidden]
  dz: [batch, classes]
reference: {call: "references.py:dense_step", tensors: numpy}

source: matmul.cu
defines: {THREADS: threads}
grid: blocks
block: threads
variants:
  naive:
    steps: &steps
      - {kernel: "{variant}_nn", arguments: [x, w1, h, batch, hidden, pixels]}
      - &activate {source: dense.cu, kernel: activate}
      - {kernel: "{variant}_nn", arguments: [h, w2, p, batch, classes, hidden]}
      - &softmax {source: dense.cu, kernel: softmax}
      - {kernel: "{variant}_tn", arguments: [h, dz, dw2, hidden, classes, batch]}
      - {kernel: "{variant}_nt", arguments: [dz, w2, dh, batch, hidden, classes]}
      - &deactivate {source: dense.cu, kernel: deactivate}
      - {kernel: "{variant}_tn", arguments: [x, dh, dw1, pixels, hidden, batch]}
      - &biases {source: dense.cu, kernel: bias_gradients}
  shared:
    steps: *steps
  cublas:
    library: true
    steps:
      - {call: &product "libraries.py:product", arguments: [x, w1, h, "'nn'"]}
      - *activate
      - {call: *product, arguments: [h, w2, p, "'nn'"]}
      - *softmax
      - {call: *product, arguments: [h, dz, dw2, "'tn'"]}
      - {call: *product, arguments: [dz, w2, dh, "'nt'"]}
      - *deactivate
      - {call: *product, arguments: [x, dh, dw1, "'tn'"]}
      - *biases
    # The kernels between the products still have a launch to choose, but it matters little.
    settings: {threads: [128, 256], blocks: [256, 1024]}
