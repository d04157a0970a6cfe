"""Trains two layers of torchtitan's debug Llama on random tokens. Its arguments are torchtitan's own."""

import sys
import tempfile
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, distribute_tensor
from torchtitan.components.dataloader import BaseDataLoader
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.config import ConfigManager

VOCAB = 2048

if not hasattr(dist, "set_timeout"):  # torchtitan 0.3.0 calls it, and torch 2.13 lacks it
    dist.set_timeout = lambda timeout, group=None: None


class RandomTokens(BaseDataLoader):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    def __init__(self, *, dp_rank, dp_world_size, seq_len, local_batch_size, **unused):
        shape = config.training.global_batch_size, seq_len + 1
        rows = torch.randint(VOCAB, shape, generator=torch.Generator().manual_seed(1))
        self.batches = rows.chunk(dp_world_size)[dp_rank].split(local_batch_size)

    def __iter__(self):
        for rows in self.batches:
            positions = torch.arange(rows.shape[1] - 1).repeat(len(rows), 1)
            yield {"input": rows[:, :-1].contiguous(), "positions": positions}, rows[:, 1:].contiguous()

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class NoTokenizer(BaseTokenizer):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, **unused):
        super().__init__()

    encode = decode = None

    def get_vocab_size(self):
        return VOCAB


output = tempfile.TemporaryDirectory()
config = ConfigManager().parse_args(["--module", "llama3", "--config", "llama3_debugmodel", *sys.argv[1:]])
del config.model_spec.model.layers[2:]
config.dump_folder = config.hf_assets_path = output.name
config.dataloader, config.tokenizer = RandomTokens.Config(), NoTokenizer.Config()
config.debug.seed, config.training.steps = 0, 1
config.parallelism.spmd_backend = "partial_dtensor"  # the default one does not run on torch 2.13
trainer = config.build()

# Sharded initialisation depends on the mesh, so every world size starts from the same whole matrices.
generator = torch.Generator().manual_seed(2)
with torch.no_grad():
    for parameter in trainer.model_parts[0].parameters():
        if parameter.dim() == 2:
            whole = (0.05 * torch.randn(parameter.shape, generator=generator)).to(trainer.device)
            if isinstance(parameter, DTensor):
                whole = distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)
            parameter.copy_(whole)

trainer.train()
trainer.close()
dist.destroy_process_group()
