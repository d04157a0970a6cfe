"""What a rank program costs, as numbers: bytes received, flops, memory and time."""
