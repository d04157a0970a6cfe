"""Holds each GPU kernel against plain operators on the host. Writes what failed to FOLDER/RANK.json."""

import copy
import json
import math
import sys
import traceback
from itertools import pairwise
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

aten = torch.ops.aten


def draw(*shapes):
    return [torch.randn(shape) for shape in shapes]


def differentiate(function, tensors, device):
    leaves = [x.detach().to(device).requires_grad_() for x in tensors]
    y = function(*leaves)
    weights = torch.arange(y.numel(), device=device).cos().view(y.shape)
    assert y.device.type == device
    return [x.cpu() for x in (y, *torch.autograd.grad((y * weights).sum(), leaves))]


def agree(on_gpu, on_host, tensors):
    assert_close(differentiate(on_gpu, tensors, "cuda"), differentiate(on_host, tensors, "cpu"), atol=2e-5, rtol=1e-4)


def score(q, k):
    return q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT / math.sqrt(q.shape[-1])


def attend(q, k, v, allowed=None, change=lambda scores: scores):
    scores = change(score(q, k))
    scores = scores if allowed is None else scores.masked_fill(~allowed, -math.inf)
    return scores.softmax(-1) @ v.repeat_interleave(q.shape[1] // v.shape[1], 1)


def band(rows, columns, first, last):
    offsets = torch.arange(columns) - torch.arange(rows)[:, None]
    return (first <= offsets) & (offsets <= last)


def check_sync_batch_norm():
    x, weight, bias, weights = draw((5, 3, 4), 3, 3, (5, 3, 4))
    own = slice(2) if rank == 0 else slice(2, 5)
    plain = nn.BatchNorm1d(3)
    plain.weight.data, plain.bias.data = weight, bias
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)).cuda()
    shard = (3 * x[own] + 1).cuda().requires_grad_()
    whole = (3 * x + 1).requires_grad_()
    y, expected = synced(shard), plain(whole)
    (y * weights[own].cuda()).sum().backward()
    (expected * weights).sum().backward()
    for parameter, other in zip(synced.parameters(), plain.parameters()):
        dist.all_reduce(parameter.grad)
        assert_close(parameter.grad.cpu(), other.grad)
    assert_close([y.cpu(), shard.grad.cpu()], [expected[own], whole.grad[own]])
    assert_close([each.cpu() for each in synced.buffers()], list(plain.buffers()))


def check_aten_attention():
    q, k, v, bias = draw((2, 4, 3, 8), (2, 4, 5, 8), (2, 4, 5, 8), (2, 4, 3, 5))
    agree(
        lambda *xs: aten._scaled_dot_product_flash_attention(*xs, is_causal=True)[0],
        lambda *xs: attend(*xs, band(3, 5, -9, 2)),
        [q, k[:, :2], v[:, :2]],
    )
    agree(
        lambda *xs: aten._scaled_dot_product_efficient_attention(*xs, True, is_causal=True)[0],
        lambda q, k, v, bias: attend(q, k, v, band(3, 5, -9, 0), bias.add),
        [q, k, v, bias],
    )
    agree(lambda *xs: aten._scaled_dot_product_cudnn_attention(*xs, None, True)[0], attend, [q, k, v])
    lse = aten._scaled_dot_product_flash_attention(q.cuda(), k.cuda(), v.cuda())[1]
    assert_close(lse.cpu(), score(q, k).logsumexp(-1))


def check_attention_dropout():
    """With the identity for values, the output shows which weights were kept."""
    q, k, v = *draw((1, 2, 8, 8), (1, 2, 8, 8)), torch.eye(8).expand(1, 2, 8, 8)
    kept = []

    def on_gpu(*xs):
        y = aten._scaled_dot_product_flash_attention(*xs, dropout_p=0.25)[0]
        kept.append(y.cpu() != 0)
        return y

    agree(on_gpu, lambda q, k, v: (score(q, k).softmax(-1) * kept[0] / 0.75) @ v, [q, k, v])
    assert 0.6 < kept[0].float().mean() < 0.9


def check_sdpa_backends():
    tensors = draw(*[(1, 2, 4, 8)] * 3)
    for backend in ("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"):
        with sdpa_kernel(getattr(SDPBackend, backend)):
            agree(F.scaled_dot_product_attention, attend, tensors)
            with torch.inference_mode():
                F.scaled_dot_product_attention(*(x.cuda() for x in tensors), dropout_p=0.5)


def check_context_parallel():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.experimental import context_parallel
    from torch.distributed.tensor.experimental._attention import context_parallel_unshard

    mesh = init_device_mesh("cuda", (2,))
    for backend, dtype, tolerance in (
        (SDPBackend.EFFICIENT_ATTENTION, torch.float32, 1e-5),
        (SDPBackend.FLASH_ATTENTION, torch.float16, 5e-3),
        (SDPBackend.CUDNN_ATTENTION, torch.float16, 5e-3),
    ):
        whole = [x.to(dtype).float().requires_grad_() for x in draw(*[(1, 2, 128, 8)] * 3)]
        expected = attend(*whole, band(128, 128, -128, 0))
        expected.sin().sum().backward()
        shards = [x.detach().to("cuda", dtype) for x in whole]
        with sdpa_kernel(backend), context_parallel(mesh, buffers=shards, buffer_seq_dims=[2] * 3):
            y = F.scaled_dot_product_attention(*(x.requires_grad_() for x in shards), is_causal=True)
            y.sin().sum().backward()
            found = context_parallel_unshard(mesh, [y, *(x.grad for x in shards)], [2] * 4)
            for x in shards:
                x.requires_grad_(False)
        found = [x.float().cpu() for x in found]
        assert_close(found, [expected, *(x.grad for x in whole)], atol=tolerance, rtol=tolerance)


def attend_packed(q, k, v, bounds, first, last):
    parts = [[x[a:b].transpose(0, 1)[None] for x in (q, k, v)] for a, b in pairwise(bounds)]
    ys = [attend(*xs, band(xs[0].shape[2], xs[0].shape[2], first, last)) for xs in parts]
    return torch.cat(ys, 2)[0].transpose(0, 1)


def check_varlen_attention():
    from torch.nn.attention.varlen import varlen_attn

    bounds = torch.tensor([0, 2, 7], dtype=torch.int32, device="cuda")
    agree(
        lambda *xs: varlen_attn(*xs, bounds, bounds, 5, 5, window_size=(2, 0), enable_gqa=True),
        lambda *xs: attend_packed(*xs, [0, 2, 7], -2, 0),
        draw((7, 4, 8), (7, 2, 8), (7, 2, 8)),
    )


def check_flash_attn_package():
    from flash_attn import flash_attn_func
    from flash_attn.flash_attn_interface import flash_attn_varlen_qkvpacked_func

    agree(
        lambda *xs: flash_attn_func(*xs, causal=True),
        lambda *xs: attend(*(x.transpose(1, 2) for x in xs), band(3, 5, -9, 2)).transpose(1, 2),
        draw((2, 3, 4, 8), (2, 5, 2, 8), (2, 5, 2, 8)),
    )
    bounds = torch.tensor([0, 2, 7], dtype=torch.int32, device="cuda")
    agree(
        lambda qkv: flash_attn_varlen_qkvpacked_func(qkv, bounds, 5, 0.0),
        lambda qkv: attend_packed(*qkv.unbind(1), [0, 2, 7], -9, 9),
        draw((7, 3, 2, 8)),
    )


def check_flex_attention():
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

    *tensors, slopes = draw((2, 4, 8, 16), (2, 2, 8, 16), (2, 2, 8, 16), 4)
    documents = torch.tensor([[0] * 3 + [1] * 5, [0] * 8])
    allowed = (documents[:, None, :, None] == documents[:, None, None, :]) & band(8, 8, -8, 0)
    ids = documents.cuda()
    mask = torch.compile(create_block_mask)(
        lambda b, h, i, j: (ids[b, i] == ids[b, j]) & (i >= j), 2, None, 8, 8, BLOCK_SIZE=2
    )
    compiled = torch.compile(flex_attention)
    agree(lambda *xs: compiled(*xs, block_mask=mask, enable_gqa=True), lambda *xs: attend(*xs, allowed), tensors)

    def on_gpu(q, k, v, slopes):
        options = {"block_mask": mask, "enable_gqa": True, "return_aux": AuxRequest(lse=True)}
        y, aux = flex_attention(q, k, v, lambda s, b, h, i, j: s + slopes[h] * (i - j), **options)
        return y + aux.lse[..., None]

    def on_host(q, k, v, slopes):
        bias = slopes[:, None, None] * (torch.arange(8)[:, None] - torch.arange(8))
        lse = (score(q, k) + bias).masked_fill(~allowed, -math.inf).logsumexp(-1, keepdim=True)
        return attend(q, k, v, allowed, bias.add) + lse

    agree(on_gpu, on_host, [*tensors, slopes])
    counts, indices = (torch.tensor([[x]], dtype=torch.int32, device="cuda") for x in ([1, 1], [[0, 1], [1, 0]]))
    diagonal = BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=4)
    agree(
        lambda *xs: compiled(*xs, block_mask=diagonal, enable_gqa=True),
        lambda *xs: attend(*xs, torch.block_diag(*torch.ones(2, 4, 4)).bool()),
        tensors,
    )


def train(model, optimizer, x, scaler):
    for _ in range(3):
        optimizer.zero_grad()
        scaler.scale(model(x).square().mean()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
    return [parameter.cpu() for parameter in model.parameters()]


def check_optimizers():
    first, (x,) = nn.Linear(3, 2), draw((4, 3))
    for kind, options in (
        (torch.optim.AdamW, {"fused": True}),
        (torch.optim.Adam, {"capturable": True}),
        (torch.optim.Adam, {"capturable": True, "fused": True}),
        (torch.optim.SGD, {"fused": True}),
    ):
        plain, model, scaler = copy.deepcopy(first), copy.deepcopy(first).cuda(), torch.amp.GradScaler()
        expected = train(plain, kind(plain.parameters(), 0.1), x, torch.amp.GradScaler(enabled=False))
        optimizer = kind(model.parameters(), 0.1, **options)
        assert_close(train(model, optimizer, x.cuda(), scaler), expected)
        assert_close(train(model, optimizer, x.cuda() * math.inf, scaler), expected)
        assert scaler.get_scale() == 2**13


def check_custom_operators():
    @torch.library.custom_op("checks::triple", mutates_args=(), device_types="cuda")
    def triple(x: torch.Tensor) -> torch.Tensor:
        assert x.is_cuda
        return 3 * x

    triple.register_autograd(lambda context, grad: triple(grad))
    agree(triple, lambda x: 3 * x, draw(4))
    a, b = (x.half() for x in draw((2, 3), (3, 2)))
    assert_close(torch.mm(a.cuda(), b.cuda(), out_dtype=torch.float32).cpu(), a.float() @ b.float())


def check_triton_imports():
    import triton
    import triton.language as tl
    from torch.utils._triton import has_triton, has_triton_package
    from triton.language.extra import libdevice

    @triton.autotune(configs=[triton.Config({"BLOCK": 64}, num_warps=4)], key=["n"])
    @triton.heuristics({"EVEN": lambda args: True})
    @triton.jit(do_not_specialize=["n"])
    def kernel(x: tl.tensor, n: tl.int32 | None, BLOCK: tl.constexpr = tl.constexpr(4)):  # noqa: B008
        return libdevice.exp(x)

    import torch._inductor.runtime.triton_compat as compat

    assert (triton.cdiv(9, 4), triton.next_power_of_2(9)) == (3, 16)
    assert not has_triton() and not has_triton_package() and not compat.HAS_TRITON


def check_deepspeed_adam():
    from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam

    first, (x,), scaler = nn.Linear(3, 2), draw((4, 3)), torch.amp.GradScaler(enabled=False)
    for kind, is_decoupled in ((torch.optim.Adam, False), (torch.optim.AdamW, True)):
        plain, on_host, on_gpu = copy.deepcopy(first), copy.deepcopy(first), copy.deepcopy(first).cuda()
        options = {"lr": 0.1, "weight_decay": 0.2}
        expected = train(plain, kind(plain.parameters(), **options), x, scaler)
        fused = FusedAdam(on_gpu.parameters(), adam_w_mode=is_decoupled, **options)
        assert_close(train(on_gpu, fused, x.cuda(), scaler), expected)
        offloaded = DeepSpeedCPUAdam(on_host.parameters(), adamw_mode=is_decoupled, **options)
        assert_close(train(on_host, offloaded, x, scaler), expected)


def check_graph_is_lazy():
    x, total = torch.ones(3, device="cuda"), torch.zeros(3, device="cuda")
    labels, state = torch.full((3,), 99, device="cuda"), torch.cuda.get_rng_state()
    graph = torch.accelerator.Graph()
    with torch.cuda.use_mem_pool(torch.cuda.MemPool()), graph:
        assert torch.cuda.is_current_stream_capturing()
        total += x
        dist.all_reduce(total)
        noise, hot = torch.rand(3, device="cuda"), F.one_hot(7 // labels, 8)
    assert not torch.cuda.is_current_stream_capturing()
    assert total.tolist() == [0] * 3 and torch.equal(state, torch.cuda.get_rng_state())
    labels.copy_(torch.tensor([1, 2, 7]))
    graph.replay()
    first = noise.clone()
    x.fill_(2)
    graph.replay()
    assert total.tolist() == [8] * 3 and hot.argmax(1).tolist() == [7, 3, 1] and not torch.equal(first, noise)
    for read in (x[0].item, x.tolist, x.cpu, x.nonzero):
        try:
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                read()
        except RuntimeError as error:
            assert "not permitted when a stream is capturing" in str(error)
        else:
            raise AssertionError(f"{read} is captured")


def check_graphed_callables():
    plain = nn.Sequential(nn.Linear(3, 4), nn.GELU(), nn.LayerNorm(4))
    sample = torch.zeros(2, 3, device="cuda", requires_grad=True)
    graphed = torch.cuda.make_graphed_callables(copy.deepcopy(plain).cuda(), (sample,))
    for _ in range(2):
        agree(graphed, plain, draw((2, 3)))


CHECKS = {name.removeprefix("check_"): check for name, check in globals().items() if name.startswith("check_")}

dist.init_process_group("nccl")
rank, failures = dist.get_rank(), {}
torch.cuda.set_device(rank)
for name in sys.argv[2:]:
    torch.manual_seed(0)
    try:
        failures[name] = CHECKS[name]()
    except Exception:
        failures[name] = traceback.format_exc()
Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(failures))
