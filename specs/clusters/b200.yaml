description: Nodes of eight NVIDIA B200 SXM GPUs of 180 GB.
source: The vendor's peak figures without sparsity, as stas00/ml-engineering collects them.
# Fitted: by benchmarks/measured_runs.py, to the runs that docs/estimates.md lists.
device:
  memory: 178GiB                 # 180 GiB, less the driver's share on an H100
  headroom: 0.06                 # SimuMax's B200 runs reserve 3 to 9% more than they allocate
  memory_bandwidth: 8.0e+12      # bytes per second
  flops:                         # per second, in matrix products; f32 is without TF32
    bf16: 2250.0e+12
    f16: 2250.0e+12
    f32: 67.0e+12                # as for h100
    i8: 4500.0e+12
  efficiency:
    products: 0.516              # fitted
    attention: 0.386             # fitted
    memory: 0.586                # fitted
  ramp: 62                       # fitted
  launch: 110.0e-6               # fitted
node:
  devices: 8
  bandwidth: 900.0e+9            # bytes per second into one device
  efficiency: 0.611              # fitted
  latency: 8.4e-6                # NCCL's tuning table, for a ring
  step_latency: 3.4e-6           # the same, for NVLink
network:
  bandwidth: 50.0e+9             # one 400 Gb/s adapter per device, as on AWS P6
  efficiency: 0.856              # as for h100: no run left its node
  adapters: 1.75                 # the same
  cross_rail: 0.82               # the same
  latency: 8.4e-6
  step_latency: 16.0e-6          # the same
measured: {runs: 16, time_error: 0.017, memory_error: 0.017}
