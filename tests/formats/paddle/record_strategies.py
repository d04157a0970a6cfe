"""Records a training step under each option of `dist.Strategy`, beside Paddle's eager step on one device.

python tests/formats/paddle/record_strategies.py    needs Paddle, but not ircli; `test_strategies.py` compares

A program is dumped just before Paddle's partition pass. No process group is made, and AMP's tests for a GPU are passed
over, so that it inserts the casts of a GPU build; that takes g++. A 3.0 beta writes a file of its own in fixtures/.
"""

import ctypes
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

# Paddle reads its rank and the world's size from the environment. These endpoints are never opened.
ENDPOINTS = [f"127.0.0.1:{46170 + rank}" for rank in range(8)]
os.environ.update(PADDLE_TRAINERS_NUM="8", PADDLE_TRAINER_ENDPOINTS=",".join(ENDPOINTS), FLAGS_enable_pir_api="1")
os.environ.update(PADDLE_TRAINER_ID="0", PADDLE_CURRENT_ENDPOINT=ENDPOINTS[0])
os.environ.pop("POD_NAME", None)  # with it, Paddle would try to join a cluster

import numpy as np  # noqa: E402
import paddle  # noqa: E402
import paddle.distributed as dist  # noqa: E402
from paddle import nn  # noqa: E402
from paddle.distributed.auto_parallel.static import engine  # noqa: E402
from paddle.distributed.auto_parallel.static.dist_input_spec import DistributedInputSpec  # noqa: E402
from paddle.distributed.fleet.utils import recompute  # noqa: E402
from record import IS_BETA, as_json, save  # noqa: E402

auto_cast = sys.modules["paddle.amp.auto_cast"]  # the module, which a function of its name hides

TENSOR_PARALLEL = SimpleNamespace(
    get_model_parallel_world_size=lambda: 2,
    get_model_parallel_rank=lambda: 0,
    get_model_parallel_group=lambda: SimpleNamespace(id=0, nranks=2, rank=0, ranks=[0, 1]),
)
HALF_KERNELS = """
#include "paddle/phi/core/kernel_factory.h"
extern "C" void add_half_kernels() {
  for (auto& [name, kernels] : phi::KernelFactory::Instance().kernels())
    for (auto [key, kernel] : phi::KernelKeyMap(kernels))
      for (auto half : {phi::DataType::FLOAT16, phi::DataType::BFLOAT16})
        if (key.dtype() == phi::DataType::FLOAT32)
          kernels.emplace(phi::KernelKey(key.backend(), key.layout(), half), kernel);
}
"""
BATCH, SEQUENCE, HIDDEN, VOCABULARY = 4, 2, 8, 12
R, S = dist.Replicate(), dist.Shard


class Case(NamedTuple):
    """`options` are those of `dist.Strategy`. The rest is what a user's script does beside them."""

    options: dict
    optimizer: str = "AdamW"
    clips: bool = False
    stages: int = 1
    blocks: int = 2
    zero: int = 0
    sequence_parallel: bool = False
    tied: bool = False


def amp(dtype, level, **more):
    return {"amp": {"enable": True, "dtype": dtype, "level": level, **more}}


def pipeline(mode, **more):
    return {"pipeline": {"enable": True, "schedule_mode": mode, "accumulate_steps": 2, "pp_degree": 2, **more}}


RECOMPUTE = {"recompute": {"enable": True}}
REFINED = [{"main_ops": ["matmul"], "num": -1, "pre_ops": [], "suf_ops": ["add"]}]
CASES = {
    "plain": Case({}),
    "amp_o1_f16": Case(amp("float16", "o1")),
    "amp_o1_f16_sgd": Case(amp("float16", "o1"), "SGD"),
    "amp_o1_f16_momentum": Case(amp("float16", "o1"), "Momentum"),
    "amp_o1_f16_adam_clip": Case(amp("float16", "o1"), "Adam", clips=True),
    "amp_o1_f16_lists": Case(amp("float16", "o1", custom_white_list=["gelu"], custom_black_list=["add"])),
    "amp_o1_f16_static_scale": Case(amp("float16", "o1", use_dynamic_loss_scaling=False)),
    "amp_o1_bf16": Case(amp("bfloat16", "o1")),
    "amp_o2_f16_sgd_clip": Case(amp("float16", "o2"), "SGD", clips=True),
    "amp_o2_f16_master_grad": Case(amp("float16", "o2", use_master_grad=True), clips=True),
    "amp_o2_f16_no_promote": Case(amp("float16", "o2", use_promote=False), "Momentum"),
    "amp_o2_bf16": Case(amp("bfloat16", "o2"), clips=True),
    "amp_o2_bf16_master_grad": Case(amp("bfloat16", "o2", use_master_grad=True)),
    "recompute": Case(RECOMPUTE),
    "recompute_refined": Case({"recompute": {"enable": True, "refined_ops_patterns": REFINED}}),
    **{f"sharding_{n}": Case({"sharding": {"enable": True, "stage": n, "degree": 2}}, zero=n) for n in (1, 2, 3)},
    "sharding_tensor_fusion": Case({"sharding": {"enable": True, "degree": 2, "enable_tensor_fusion": True}}, zero=1),
    "gradient_merge": Case({"gradient_merge": {"enable": True, "k_steps": 2}}),
    "pipeline_1f1b": Case(pipeline("1F1B"), stages=2),
    "pipeline_fthenb": Case(pipeline("FThenB"), stages=2),
    "pipeline_vpp": Case(pipeline("VPP", vpp_degree=2, vpp_seg_method="Block"), stages=2, blocks=4),
    "pipeline_shared_params": Case(pipeline("1F1B", auto_parallel_sync_shared_params=True), stages=2, tied=True),
    "fused_passes": Case({"fused_passes": {"enable": True, "gemm_epilogue": True, "dropout_add": True}}),
    "c_embedding": Case({"mp_optimization": {"replace_with_c_embedding": True}}),
    "parallel_cross_entropy": Case({"mp_optimization": {"replace_with_parallel_cross_entropy": True}}),
    "mp_overlap": Case({"mp_optimization": {"allreduce_matmul_grad_overlapping": True}}),
    "dp_optimization": Case({"dp_optimization": {"enable": True}}),
    "sp_optimization": Case({"sp_optimization": {"enable": True}}, sequence_parallel=True),
    "pipeline_amp": Case(amp("float16", "o1") | RECOMPUTE | pipeline("1F1B"), clips=True, stages=2, zero=1),
    "together": Case(amp("float16", "o2", use_master_grad=True) | RECOMPUTE, clips=True, zero=1),
}
BETA_CASES = ("plain", "amp_o1_f16_adam_clip", "amp_o2_bf16", "sharding_1", "pipeline_1f1b", "together")


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(HIDDEN), nn.Linear(HIDDEN, 12), nn.Linear(12, HIDDEN)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class Model(nn.Layer):
    def __init__(self, case):
        super().__init__()
        self.case, self.meshes = case, ()
        self.embed = nn.Embedding(VOCABULARY, HIDDEN)
        self.blocks = nn.LayerList([Block() for _ in range(case.blocks)])
        self.head = None if case.tied else nn.Linear(HIDDEN, VOCABULARY, bias_attr=False)

    def shard(self, meshes):
        """As in Megatron, with a mesh for each pipeline stage."""
        self.meshes = meshes
        shard(self.embed, meshes[0], weight=S(1))
        for index, block in enumerate(self.blocks):
            mesh = meshes[index % len(meshes)]
            shard(block.norm, mesh, weight=R, bias=R)
            shard(block.up, mesh, weight=S(1), bias=S(0))
            shard(block.down, mesh, weight=S(0), bias=R)
        if self.head:
            shard(self.head, meshes[-1], weight=S(1))

    def reshard(self, x, stage, placements):
        return dist.reshard(x, self.meshes[stage % len(self.meshes)], placements) if self.meshes else x

    def forward(self, ids):
        x = self.embed(ids)
        for index, block in enumerate(self.blocks):
            x = self.reshard(x, index, [S(0), S(1) if self.case.sequence_parallel else R])
            x = recompute(block, x) if self.meshes and "recompute" in self.case.options else block(x)
        if self.head:
            return self.head(x)
        return paddle.matmul(x, self.reshard(self.embed.weight, -1, [R, S(1)]), transpose_y=True)


def shard(layer, mesh, **placements):
    for name, placement in placements.items():
        setattr(layer, name, dist.shard_tensor(getattr(layer, name), mesh, [R, placement]))


def loss_of(logits, label):
    return nn.functional.cross_entropy(logits.astype("float32"), label, reduction="none").mean()


def make_optimizer(case, model, **options):
    clip = nn.ClipGradByGlobalNorm(0.5) if case.clips else None
    return getattr(paddle.optimizer, case.optimizer)(0.125, parameters=model.parameters(), grad_clip=clip, **options)


class Dumped(Exception):
    pass


def cast_parameters(model, dtype):
    gpu = SimpleNamespace(is_gpu_place=lambda: True, is_xpu_place=lambda: False, is_custom_place=lambda: False)
    with mock.patch.multiple(
        auto_cast,
        _dygraph_tracer=lambda: SimpleNamespace(_expected_place=gpu),
        _is_gpu_float16_supported=lambda: True,
        _is_gpu_bfloat16_supported=lambda: True,
    ):
        paddle.amp.decorate(model, level="O2", dtype=dtype)


def build(case):
    """Paddle's engine with its forward program, and each parameter's name in that program."""
    meshes = [dist.ProcessMesh(ranks, ["dp", "tp"]) for ranks in np.arange(4 * case.stages).reshape(-1, 2, 2).tolist()]
    model, strategy = Model(case), dist.Strategy()
    for group, options in case.options.items():
        for name, value in options.items():
            setattr(getattr(strategy, f"_{group}"), name, value)
    model.shard(meshes)
    if pure := strategy.amp.enable and strategy.amp.level == "o2":
        cast_parameters(model, strategy.amp.dtype)
    optimizer = make_optimizer(case, model, multi_precision=pure)
    if case.zero:
        stage = getattr(dist, f"ShardingStage{case.zero}")
        optimizer = dist.shard_optimizer(optimizer, stage(meshes[0]) if IS_BETA else stage("dp", meshes[0]))
    ids = DistributedInputSpec([BATCH, SEQUENCE], "int64", "ids", True, meshes[0], [S(0), R])
    label = DistributedInputSpec([BATCH, SEQUENCE, 1], "int64", "label", True, meshes[-1], [S(0), R])
    names = [param.name for param in model.parameters()]
    with (
        mock.patch.object(engine.Engine, "_prepare_data_spec", return_value=([ids], [label])),
        mock.patch.object(engine, "get_default_cluster"),  # the betas ask for a GPU there
    ):
        return dist.to_static(model, mock.Mock(), loss_of, optimizer, strategy)._engine, names


def dump(case):
    def stop(program, *_):
        raise Dumped(str(program), as_json(program))

    built, names = build(case)
    try:
        with (
            mock.patch.object(engine, "apply_partition_pass", stop),
            mock.patch.object(auto_cast, "in_pir_mode", lambda: True),  # which casts without asking for a GPU
            mock.patch.object(dist.fleet, "get_hybrid_communicate_group", lambda: TENSOR_PARALLEL),
            mock.patch.object(paddle.base.core, "reshard", lambda tensor, _: tensor),  # it would send a tied weight
            mock.patch.object(paddle.device, "synchronize"),
            mock.patch("paddle.distributed.fleet.utils.tensor_fusion_helper.__current_device_type__", "gpu"),
        ):
            built._prepare_program("train")
    except Dumped as dumped:
        return dict(zip(("printed", "json"), dumped.args)), names
    raise AssertionError("Paddle did not reach its partition pass")


def state_of(model, optimizer, names):
    """The parameters and the optimizer's state, each under a parameter's name in the dump and its own suffix."""
    state = {}
    for param, name in zip(model.parameters(), names):
        state[name] = param.numpy().copy()
        for kind, held in optimizer._accumulators.items():
            state[f"{name}_{kind}_0"] = held[param.name].numpy().copy()
    return state


def step_eagerly(case, names):
    """The second step in f32, so that the optimizer has a state. The weights before it fit every half precision."""
    rng, model = np.random.default_rng(0), Model(case)
    optimizer = make_optimizer(case, model)
    for _ in range(2):
        for param in model.parameters():
            param.set_value((rng.integers(-32, 33, param.shape) / 64).astype("float32"))
        ids, label = (rng.integers(VOCABULARY, size=(BATCH, SEQUENCE, *last)) for last in ((), (1,)))
        inputs = {"ids": ids, "label": label} | state_of(model, optimizer, names)
        loss = loss_of(model(paddle.to_tensor(ids)), paddle.to_tensor(label))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
    return {"inputs": plain(inputs), "expected": plain({"loss_0": loss.numpy()} | state_of(model, optimizer, names))}


def plain(arrays):
    return {name: [float(f"{number:.6g}") for number in x.flat] for name, x in arrays.items()}


def record(case):
    paddle.disable_static()
    dumps, names = dump(case)
    paddle.disable_static()
    return dumps | step_eagerly(case, names)


def allow_halves():
    """Paddle builds an op only in the dtypes that have a kernel. These entries are never run."""
    root = Path(paddle.__file__).parent
    library = root / ("base/libpaddle.so" if IS_BETA else "libs/libphi_core.so")
    with tempfile.TemporaryDirectory() as folder:
        includes = [f"-I{root}/include", f"-I{root}/include/third_party"]
        command = ["g++", "-std=c++17", "-shared", "-fPIC", "-w", *includes, "-o", f"{folder}/halves.so"]
        subprocess.run([*command, "-xc++", "-", "-xnone", library], input=HALF_KERNELS, text=True, check=True)
        ctypes.CDLL(f"{folder}/halves.so").add_half_kernels()


def main():
    allow_halves()
    names = BETA_CASES if IS_BETA else CASES
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:  # Paddle keeps global state
        recorded = dict(zip(names, pool.map(record, [CASES[name] for name in names], chunksize=1)))
    save(recorded, "beta_strategies" if IS_BETA else "strategies")


if __name__ == "__main__":
    main()
