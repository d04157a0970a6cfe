description: NVIDIA DGX A100 nodes, each with eight A100 SXM GPUs of 80 GB.
source: NVIDIA's peak figures for the A100 SXM 80GB and the DGX A100, without sparsity.
# Fitted: by benchmarks/measured_runs.py, to the runs that docs/estimates.md lists.
device:
  memory: 79.1GiB                # what PyTorch reports as the total: the driver keeps the rest
  headroom: 0.06                 # SimuMax's B200 runs reserve 3 to 9% more than they allocate
  memory_bandwidth: 2.039e+12    # bytes per second
  flops:                         # per second, in matrix products; f32 is without TF32
    bf16: 312.0e+12
    f16: 312.0e+12
    f32: 19.5e+12
    f64: 19.5e+12
    i8: 624.0e+12
  efficiency:
    products: 0.656              # fitted
    attention: 0.171             # fitted
    memory: 0.768                # fitted
  ramp: 59                       # fitted
  launch: 110.0e-6               # fitted
node:
  devices: 8
  bandwidth: 300.0e+9            # bytes per second into one device: NVLink's 600 GB/s count both directions
  efficiency: 0.752              # fitted
  latency: 8.4e-6                # NCCL's tuning table, for a ring
  step_latency: 3.4e-6           # the same, for NVLink
network:
  bandwidth: 25.0e+9             # one 200 Gb/s adapter per device
  efficiency: 1                  # fitted
  adapters: 4.97                 # fitted
  cross_rail: 0.394              # fitted
  latency: 8.4e-6
  step_latency: 12.0e-6          # fitted
measured: {runs: 28, time_error: 0.059}
