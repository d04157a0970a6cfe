"""A Paddle model whose loss is a mean over a batch that is sharded over two ranks: paddle_mean.py BATCH"""

import sys

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.static.dist_input_spec import DistributedInputSpec

mesh = dist.ProcessMesh([0, 1], dim_names=["dp"])


class Model(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = dist.shard_tensor(self.create_parameter([4, 4]), mesh, [dist.Replicate()])

    def forward(self, x):
        return paddle.matmul(x, self.weight)


def loss(y, label):
    return dist.reshard((y * label).mean(), mesh, [dist.Replicate()])


def batch(name):
    return [DistributedInputSpec([int(sys.argv[1]), 4], "float32", name, True, mesh, [dist.Shard(0)])]


model = dist.to_static(Model(), None, loss, input_spec=[batch("x"), batch("label")])
model.eval()
