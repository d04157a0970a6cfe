description: Nodes of eight NVIDIA H200 SXM GPUs of 141 GB. No run on them was measured.
source: The vendor's peak figures, as stas00/ml-engineering collects them. All else is the H100's.
base: h100
device:
  memory: 139.5GiB               # 141 GiB, less the driver's share on an H100
  memory_bandwidth: 4.8e+12
measured: null
