"""What a GPU needs of a step, checked without one: few launches, whole compiled graphs, and replay."""

import sys
from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import JITFunction

from graph_replay import Recording, replace_cuda_graphs
from support import METHODS, final_state, metrics, recipe_of, stepper_and_batch, takes_tokens, train
from viewmill.engine.configure import load_config
from viewmill.engine.training_backbone import TrainingBackbone
from viewmill.methods import ops
from viewmill.methods.ops.scaling import TensorScaler
from viewmill.models.encoders.images import IMAGENET, ImageEncoder
from viewmill.models.norms import GroupedBatchNorm, SyncBatchNorm, synchronise_batch_norms

CAPTURABLE = [name for name in METHODS if load_config(recipe_of(name))[1].capturable]
OPTIMISERS = {
    "simclr": {"optimiser.name": "lars", "optimiser.lars": "simclr", "optimiser.lr": 1},
    "moco-v2": {"optimiser.name": "sgd", "optimiser.lr": 0.05},
    "byol": {"optimiser.name": "lars", "optimiser.lars": "clipped", "optimiser.lr": 1},
    "swav": {"method.frozen_epochs": 0.125, "method.queue_from_epoch": 0.125, "method.queue": 4, "views.local": None},
    "dino": {"method.frozen_epochs": 0.125, "optimiser.final_weight_decay": 0.9, "optimiser.clip_each_norm": 0.1},
}
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="stands in for a GPU")


def narrow_network():
    return nn.Sequential(nn.Conv2d(3, 16, 8, 8), nn.BatchNorm2d(16), nn.ReLU())


def changing(batch, step):
    generator = torch.Generator().manual_seed(step)
    stacks = tuple(torch.randn(stack.shape, generator=generator, dtype=stack.dtype) for stack in batch.stacks)
    return replace(batch, ids=torch.randperm(128, generator=generator)[: len(batch)], stacks=stacks, seed=step)


@without_gpu
@pytest.mark.parametrize("method", CAPTURABLE)
def test_a_step_traced_once_and_replayed_gives_the_eager_weights(monkeypatch, triton_device, method):
    replays = 20 if method in OPTIMISERS else 3
    if method not in OPTIMISERS:  # those cover every kernel, and the interpreter is slow
        monkeypatch.delenv("VIEWMILL_TRITON")
    replace_cuda_graphs(monkeypatch)
    states = []
    for graphed in (False, True):
        torch.manual_seed(0)
        settings = {"cuda_graphs": graphed, "precision": "fp64"} | OPTIMISERS.get(method, {})
        images = 4 if method in ("swav", "dino") else 16  # the interpreter takes their rows one at a time
        network = None if takes_tokens(method) else narrow_network()
        stepper, batch = stepper_and_batch(method, network=network, images=images, **settings)
        weight = next(layer.weight for layer in stepper.method.backbone.modules() if isinstance(layer, nn.Conv2d))
        start = weight.detach().clone()
        for step in range(replays + 9):
            stepper(changing(batch, step), step)
        states.append(stepper.state()[0])
        assert not torch.allclose(start, weight)
    assert Recording.replays >= replays
    assert_close(*states, atol=1e-10, rtol=1e-8)


@without_gpu
def test_replay_would_expose_a_value_that_the_host_changes(monkeypatch, triton_device):
    replace_cuda_graphs(monkeypatch)
    weights = []
    for graphed in (False, True):
        stepper, batch = stepper_and_batch("byol", cuda_graphs=graphed)
        method = stepper.method
        method.after_update = lambda step, method=method: ops.momentum_update(method.target, method.online, step / 9)
        for step in range(8):
            stepper(batch, step)
        weights.append(method.target[1][0].weight)
    assert not torch.allclose(*weights)


@without_gpu
def test_a_replayed_run_logs_what_an_eager_one_does_through_a_ramp(folder, tmp_path, monkeypatch, triton_device):
    replace_cuda_graphs(monkeypatch)
    monkeypatch.delenv("VIEWMILL_TRITON")
    settings = {"steps": 14, "ramp": {"first": 0.5, "stages": 1, "until": 0.5}, "monitor.every": 1}
    runs = [train("byol", folder, tmp_path / str(each), cuda_graphs=each, **settings) for each in (False, True)]
    assert Recording.replays == 6
    for name in ("loss", "gradient_norm", "online_probe", "lr"):
        eager, replayed = ([row[name] for row in metrics(run)] for run in runs)
        assert replayed == pytest.approx(eager, rel=1e-4)
    assert_close(*map(final_state, runs))


@pytest.mark.cuda
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("method", [*OPTIMISERS, "deepcluster-v2"])
def test_cuda_graphs_train_as_eager_steps_do(folder, tmp_path, method, compiled):
    """The weights must have moved ten times as far as the two runs differ."""
    torch.compiler.reset()
    settings = {"steps": 16, "optimiser.name": "sgd", "optimiser.lr": 0.05, "compile": compiled}
    variants = {"eager": {}, "graphed": {"cuda_graphs": True}, "still": {"optimiser.lr": 0}}
    runs = [train(method, folder, tmp_path / name, **settings | own) for name, own in variants.items()]
    eager, graphed, still = (final_state(run)["method/backbone.net.0.0.weight"] for run in runs)
    assert 10 * (graphed - eager).norm() < (eager - still).norm()


def test_a_step_that_cannot_be_captured_says_why_and_trains(folder, tmp_path, capsys):
    assert len(metrics(train("inpainting", folder, tmp_path, steps=2, cuda_graphs=True))) == 2
    assert "without a CUDA graph" in capsys.readouterr().err


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        name = operation.__name__
        if name == "_foreach_mul_.List" and arguments[0][0].shape != arguments[1][0].shape:
            self.counts[name] += len(arguments[0])  # CUDA's fused path needs equal shapes
        elif not operation.is_view and "empty" not in name and not name.startswith(("_record", "_unsafe_view")):
            self.counts[name] += 1
        return None if name.startswith("_fused_") else operation(*arguments, **named or {})


def launches_in_a_step(monkeypatch, recipe):
    monkeypatch.setattr("viewmill.methods.ops.backend.uses_triton", lambda device: True)
    monkeypatch.setattr(sys.modules["torch.optim.sgd"], "_device_dtype_check_for_fused", lambda *_, **__: None)
    config = load_config(recipe)[0]
    settings = {"method": config.method.model_dump(), "optimiser": config.optimiser.model_dump()}
    method = recipe.removesuffix("-cifar")
    stepper, batch = stepper_and_batch(method, torch.device("meta"), config.backbone, images=64, **settings)
    kernel = (
        JITFunction
        if torch.cuda.is_available()
        else pytest.importorskip("triton.runtime.interpreter").InterpretedFunction
    )
    launches = Launches()
    monkeypatch.setattr(kernel, "run", lambda *_, **__: launches.counts.update(["triton"]))
    with launches:
        stepper(batch, 0)
        launches.counts.clear()
        stepper(batch, 1)
    return launches.counts


def test_moco_launches_at_most_two_and_a_half_times_as_much_as_simclr(monkeypatch):
    simclr, moco = (launches_in_a_step(monkeypatch, f"{name}-cifar") for name in ("simclr", "moco-v2"))
    assert simclr["_foreach_mul_.List"] == 1  # LARS
    assert simclr["triton"] and moco["triton"]
    assert moco.total() <= 2.5 * simclr.total(), (simclr.total(), moco.total(), moco)


@pytest.fixture
def compiled_graphs(monkeypatch):
    """The names of the operations in each graph that torch.compile makes."""
    graphs = []
    compile_for_real = torch.compile

    def backend(graph, _):
        parts = [part for part in graph.modules() if isinstance(part, torch.fx.GraphModule)]
        graphs.append(Counter(str(node.target) for part in parts for node in part.graph.nodes))
        return graph.forward

    def compile_whole(function, **options):
        return compile_for_real(function, backend=backend, fullgraph=True, **options)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", compile_whole)
    return graphs


def test_resnet50_on_eight_ranks_compiles_to_one_graph_for_each_resolution(compiled_graphs):
    dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    try:
        plain = ImageEncoder.untrained("resnet50", IMAGENET).check_sizes([32]).backbone
        synchronise_batch_norms(plain)
        backbone = TrainingBackbone(plain, compiled=True)
        for size in (64, 32, 64):
            backbone(torch.randn(2, 3, size, size)).sum().backward()
    finally:
        dist.destroy_process_group()
    assert len(compiled_graphs) == 2
    for operations in compiled_graphs:  # each of the 53 norms reduces once forward, and once backward
        assert sum(count for name, count in operations.items() if "all_reduce" in name) == 2 * 53
        assert not [name for name in operations if name == "item" or "nonzero" in name]


@pytest.mark.parametrize("method", ["swav", "moco-v2"])
def test_chunks_compile_without_more_graphs_and_train_alike(folder, tmp_path, compiled_graphs, method):
    settings = {"steps": 3, "chunks": 2, "precision": "fp64", "monitor.evaluations": 1}
    runs = [train(method, folder, tmp_path / str(each), compile=each, **settings) for each in (False, True)]
    assert len(compiled_graphs) == 2  # SwAV's two resolutions; MoCo's two encoders
    assert_close(*map(final_state, runs))


@pytest.mark.parametrize("shape", [(12, 5), (12, 5, 3, 4)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_synchronised_norm_equals_torchs_in_one_process(shape, dtype):
    wide = torch.promote_types(dtype, torch.float32)
    kind = nn.BatchNorm1d if len(shape) == 2 else nn.BatchNorm2d
    values = (100 + torch.randn(shape)).to(dtype).requires_grad_()
    upstream = torch.randn(shape).to(dtype)
    results = []
    for layer in (kind(5).to(wide), SyncBatchNorm(kind(5).to(wide))):
        layer.weight.data.copy_(torch.arange(5) - 2)
        output = layer(values)
        results.append(
            (output, torch.autograd.grad(output, [values, *layer.parameters()], upstream), layer.state_dict())
        )
    tolerance = 1e-9 if dtype == torch.float64 else 0.05
    assert_close(*results, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("samples", "parts"), [(16, 4), (8, 2), (14, 3), (3, 1)])
@pytest.mark.parametrize("one_by_one", [{"cpu"}, set()])
def test_grouped_norm_keeps_its_group_size_in_any_share_of_the_batch(monkeypatch, samples, parts, one_by_one):
    monkeypatch.setattr("viewmill.models.norms.COPIES_COST_MORE_THAN_CALLS", one_by_one)
    values = torch.randn(samples, 3, 2, 5).contiguous(memory_format=torch.channels_last).requires_grad_()
    plain = [nn.BatchNorm2d(3) for _ in range(parts)]
    expected = torch.cat([layer(part) for layer, part in zip(plain, values.chunk(parts), strict=True)])
    grouped = GroupedBatchNorm(nn.BatchNorm2d(3), groups=4, batch_size=16)
    output = grouped(values)
    assert_close(*((each, torch.autograd.grad(each.sin().sum(), values)) for each in (output, expected)))
    assert output.is_contiguous(memory_format=torch.channels_last)
    if samples % parts == 0:
        assert_close(grouped.running_var, torch.stack([layer.running_var for layer in plain]).mean(0))


def test_each_tensor_gets_its_own_factor():
    scaler = TensorScaler()
    for shapes in ([(3,), (300, 2), (4, 5, 3, 3)], [(256,), (1,)]):
        tensors = [torch.randn(shape) for shape in shapes]
        tensors[-1] = tensors[-1].movedim(0, -1)
        factors = torch.randn(len(tensors))
        expected = [tensor * factor for tensor, factor in zip(tensors, factors, strict=True)]
        scaler.scale_(tensors, factors)
        assert_close(tensors, expected)


def test_a_scheduled_decay_and_clipping_each_tensor_equal_torchs_parts():
    settings = {"precision": "fp64", "optimiser.final_weight_decay": 3, "optimiser.clip_each_norm": 0.05}
    stepper, batch = stepper_and_batch("simclr", network=narrow_network(), optimiser={"name": "adamw"}, **settings)
    weight = stepper.method.backbone.net[0].weight
    twin = weight.detach().clone().requires_grad_()
    reference = torch.optim.AdamW([twin])
    weight.register_hook(lambda gradient: setattr(twin, "grad", gradient.clone()))
    for step in (0, 50):
        output = stepper(batch, step)
        assert output.metrics["gradient_norm"] > torch.nn.utils.clip_grad_norm_(twin, 0.05) > 0.05
        reference.param_groups[0].update(lr=stepper.rate, weight_decay=0.25 + step / 100 * 2.75)
        reference.step()
    assert_close(weight, twin)
