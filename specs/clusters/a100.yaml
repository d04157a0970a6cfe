description: NVIDIA DGX A100 nodes, each with eight A100 SXM GPUs of 80 GB.
source: NVIDIA's peak figures for the A100 SXM 80GB and the DGX A100, without sparsity.
device:
  memory: 79.1GiB              # what PyTorch reports as the total: the driver keeps the rest
  memory_bandwidth: 2.039e+12  # bytes per second
  flops:                       # per second, in matrix products; f32 is without TF32
    bf16: 312.0e+12
    f16: 312.0e+12
    f32: 19.5e+12
    f64: 19.5e+12
    i8: 624.0e+12
node:
  devices: 8
  bandwidth: 300.0e+9          # bytes per second into one device: NVLink's 600 GB/s count both directions
network:
  bandwidth: 25.0e+9           # one 200 Gb/s adapter per device
