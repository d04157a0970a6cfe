description: NVIDIA DGX H100 nodes, each with eight H100 SXM GPUs of 80 GB.
source: NVIDIA's peak figures for the H100 SXM and the DGX H100, without sparsity.
device:
  memory: 79.1GiB              # what PyTorch reports as the total: the driver keeps the rest
  memory_bandwidth: 3.35e+12   # bytes per second
  flops:                       # per second, in matrix products; f32 is without TF32
    bf16: 989.0e+12
    f16: 989.0e+12
    f32: 67.0e+12
    f64: 67.0e+12
    i8: 1979.0e+12
node:
  devices: 8
  bandwidth: 450.0e+9          # bytes per second into one device: NVLink's 900 GB/s count both directions
network:
  bandwidth: 50.0e+9           # one 400 Gb/s adapter per device
