{base: h100, device: {memory: 40GiB, launch: 0}}
