description: NVIDIA DGX H100 nodes, each with eight H100 SXM GPUs of 80 GB.
source: NVIDIA's peak figures for the H100 SXM and the DGX H100, without sparsity.
# Fitted: by benchmarks/measured_runs.py, to the runs that docs/estimates.md lists.
device:
  memory: 79.1GiB                # what PyTorch reports as the total: the driver keeps the rest
  headroom: 0.06                 # SimuMax's B200 runs reserve 3 to 9% more than they allocate
  memory_bandwidth: 3.35e+12     # bytes per second
  flops:                         # per second, in matrix products; f32 is without TF32
    bf16: 989.0e+12
    f16: 989.0e+12
    f32: 67.0e+12
    f64: 67.0e+12
    i8: 1979.0e+12
  efficiency:
    products: 0.8                # fitted
    attention: 0.17              # fitted
    memory: 0.45                 # fitted
  ramp: 61                       # fitted
  launch: 88.0e-6                # fitted
node:
  devices: 8
  bandwidth: 450.0e+9            # bytes per second into one device: NVLink's 900 GB/s count both directions
  efficiency: 0.82               # fitted
  latency: 8.4e-6                # NCCL's tuning table, for a ring
  step_latency: 3.4e-6           # the same, for NVLink
network:
  bandwidth: 50.0e+9             # one 400 Gb/s adapter per device
  efficiency: 0.856              # fitted
  adapters: 1.75                 # fitted
  cross_rail: 0.82               # fitted
  latency: 8.4e-6
  step_latency: 16.0e-6          # fitted
measured: {runs: 27, time_error: 0.081}
