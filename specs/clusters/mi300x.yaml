description: Nodes of eight AMD MI300X GPUs of 192 GB. No run on them was measured.
source: The vendor's peak figures, as stas00/ml-engineering collects them. All else is the H100's, the network too.
base: h100
device:
  memory: 190GiB                 # 192 GiB, less the driver's share on an H100
  memory_bandwidth: 5.3e+12
  flops: {bf16: 1307.0e+12, f16: 1307.0e+12, i8: 2610.0e+12}
  efficiency:                    # the H100's, scaled by the best products measured there: 51% of the peak against 80%
    products: 0.51
    attention: 0.11
node:
  bandwidth: 448.0e+9
  peer_bandwidth: 64.0e+9        # each pair of GPUs has one link
measured: null
