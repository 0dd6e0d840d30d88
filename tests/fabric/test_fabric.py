import copy
import pickle
import random
import warnings

import numpy as np
import pytest
import torch
from small import DEVICE
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset

import fulmen
from fulmen import Fabric
from fulmen.fabric import is_wrapped
from fulmen.fabric.wrappers import _unwrap_objects
from fulmen.plugins import MixedPrecision, Precision
from fulmen.strategies import DataParallelStrategy, SingleDeviceStrategy

X = torch.linspace(-1, 1, 16).reshape(8, 2)


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
        self.seen = None

    def forward(self, x):
        self.seen = x.dtype
        return self.layers(x)

    def generate(self, x):
        return self(x) + 1

    def training_step(self, x):
        return self(x).square().mean()

    def describe(self):
        return "a net"


def sgd(module, **options):
    return torch.optim.SGD(module.parameters(), lr=0.1, **options)


def same(first, second):
    return all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(first.parameters(), second.parameters(), strict=True))


def scaled():
    return MixedPrecision("16-mixed", DEVICE, torch.amp.GradScaler(DEVICE, init_scale=256))


@pytest.mark.parametrize("clip", [{}, {"max_norm": 0.1}, {"clip_val": 0.01}])
@pytest.mark.parametrize("mixed", [False, True])
def test_training_matches_plain_pytorch(clip, mixed):
    plain, net, fabric = Net().to(DEVICE), Net(), Fabric(accelerator="cpu", plugins=scaled() if mixed else None)
    reference, scaler = sgd(plain, momentum=0.9), torch.amp.GradScaler(DEVICE, init_scale=256, enabled=mixed)
    model, optimizer = fabric.setup(net, sgd(net, momentum=0.9))
    for (x,) in fabric.setup_dataloaders(DataLoader(TensorDataset(X), batch_size=2)):
        optimizer.zero_grad()
        fabric.backward(model(x).square().mean())
        norm = fabric.clip_gradients(model, optimizer, **clip) if clip else None
        optimizer.step()

        reference.zero_grad()
        with torch.autocast(DEVICE, torch.float16, enabled=mixed):
            output = plain(x.half() if mixed else x)
        scaler.scale(output.float().square().mean()).backward()
        scaler.unscale_(reference)
        if "max_norm" in clip:
            assert norm == nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        elif clip:
            nn.utils.clip_grad_value_(plain.parameters(), 0.01)
        scaler.step(reference)
        scaler.update()
    assert same(net, plain) and not same(net, Net())


@pytest.mark.parametrize(
    ("precision", "inputs", "weights"),
    [
        ("64-true", torch.float64, torch.float64),
        ("bf16-true", torch.bfloat16, torch.bfloat16),
        ("bf16-mixed", torch.bfloat16, torch.float32),
        ("bf16", torch.bfloat16, torch.float32),
        (32, torch.float32, torch.float32),
    ],
)
def test_forward_casts_in_and_back_out(precision, inputs, weights):
    fabric = Fabric(accelerator="cpu", precision=precision)
    model = fabric.setup(Net())
    assert (model(X.to(DEVICE)).dtype, model.seen, model.dtype) == (torch.float32, inputs, weights)
    with fabric.init_module():
        assert nn.Linear(1, 1).weight.dtype == weights
    with fabric.init_tensor():
        assert torch.ones(1).dtype == weights
    assert torch.get_default_dtype() == torch.float32


def test_empty_init_draws_no_random_numbers():
    before = torch.get_rng_state()
    with Fabric(accelerator="cpu").init_module(empty_init=True):
        layer = nn.Linear(8, 8)
    assert torch.equal(before, torch.get_rng_state()) and not layer.weight.is_meta


@pytest.mark.cpu_only("it gives the module host tensors")
def test_a_bare_backward_is_refused_only_where_it_would_be_wrong():
    Fabric(accelerator="cpu", precision="64-true").setup(Net())(X).sum().backward()
    with pytest.raises(RuntimeError, match=r"fabric\.backward"):
        Fabric(accelerator="cpu", plugins=scaled()).setup(Net())(X).sum().backward()


@pytest.mark.cpu_only("it gives the module host tensors")
def test_the_module_wrapper_stands_in_for_the_original():
    net = Net().eval()
    model = Fabric(accelerator="cpu").setup(net)
    model.seen, model.extra = 5, nn.Linear(1, 1)
    assert (net.seen, net.extra, model.module, model.layers) == (5, model.extra, net, net.layers)
    assert not model.training and model.train().training and net.layers.training
    assert list(model.state_dict()) == list(net.state_dict())
    del model.extra
    model.load_state_dict(Net(1).state_dict())
    assert same(net, Net(1))
    outer = nn.Sequential(model)
    outer.load_state_dict(nn.Sequential(Net(2)).state_dict())
    assert same(net, Net(2)) and list(outer.state_dict()) == list(nn.Sequential(net).state_dict())
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(X), model(X)) and twin.module is not net
    with pytest.raises(AttributeError, match="nothing"):
        _ = model.nothing


def test_the_optimizer_wrapper_stands_in_for_the_original():
    steps = []

    class Counter:
        def on_after_optimizer_step(self, strategy, optimizer):
            steps.append((strategy, optimizer))

    fabric, net = Fabric(accelerator="cpu", callbacks=Counter()), Net()
    original = sgd(net)
    optimizer = fabric.setup_optimizers(original)
    assert isinstance(optimizer, torch.optim.SGD) and optimizer.optimizer is original
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    saved = copy.deepcopy(optimizer.state_dict())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert optimizer.step(lambda: 3) == 3
        scheduler.step()
    assert original.param_groups[0]["lr"] == pytest.approx(0.01) and steps == [(fabric.strategy, original)]
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups is original.param_groups and original.param_groups[0]["lr"] == 0.1
    net(X).sum().backward()
    optimizer.zero_grad(set_to_none=False)
    assert not net.layers[0].weight.grad.any()


def test_forward_methods_keep_ranks_in_step(on_ranks):
    def run(fabric):
        model = fabric.setup(Net())
        assert model.describe() == "a net"
        with pytest.raises(RuntimeError, match=r"mark_forward_method\('generate'\)"):
            model.generate(X)
        for bad, error in (("forward", ValueError), ("nothing", AttributeError), (3, TypeError)):
            with pytest.raises(error):
                model.mark_forward_method(bad)
        model.mark_forward_method(model.generate)
        x = X.chunk(2)[fabric.global_rank]
        fabric.backward(model.generate(x).mean())
        fabric.backward(model.training_step(x))
        assert "forward" not in vars(model.module)
        return model.layers[0].weight.grad

    plain = Net()
    (plain.generate(X).mean() + plain.training_step(X)).backward()
    for gradient in on_ranks(run):
        torch.testing.assert_close(gradient, plain.layers[0].weight.grad)


def test_gradients_stay_local_without_sync(on_ranks):
    def run(fabric):
        model, gradients = fabric.setup(nn.Linear(1, 1)), []
        for blocked in (True, False):
            with fabric.no_backward_sync(model, enabled=blocked):
                fabric.backward(model(torch.tensor([fabric.global_rank + 1.0])).sum())
            gradients.append(model.weight.grad.item())
        return gradients

    assert on_ranks(run) == [[1, 3], [2, 3]]


@pytest.mark.cpu_only("it gives the module host tensors")
def test_a_compiled_module_is_compiled_again_around_the_wrapper(on_ranks):
    def run(fabric):
        graphs, net = [], Net()
        model = fabric.setup(torch.compile(net, backend=lambda graph, _: graphs.append(graph) or graph.forward))
        x = X.chunk(2)[fabric.global_rank]
        fabric.backward(model(x).mean())
        fabric.backward(model.training_step(x))
        compiled = len(graphs)
        assert model.training_step(x).ndim == 0 and model(x).ndim == 2
        assert 0 < compiled == len(graphs) and isinstance(
            model._forward_module._orig_mod, nn.parallel.DistributedDataParallel
        )
        assert model.module is net and list(model.state_dict()) == list(net.state_dict())
        return net.layers[0].weight.grad

    plain = Net()
    (plain(X).mean() + plain.training_step(X)).backward()
    torch.testing.assert_close(on_ranks(run), [plain.layers[0].weight.grad] * 2)


@pytest.mark.cpu_only("it gives the module host tensors")
def test_checkpoints_move_between_compiled_and_plain_modules():
    fabric, partly = Fabric(accelerator="cpu"), Net(1)
    partly.layers = torch.compile(partly.layers, backend="eager")
    fabric.save("a.ckpt", {"model": fabric.setup(partly)})
    assert list(fabric.load("a.ckpt")["model"]) == list(Net().state_dict())
    for target in (Net(), torch.compile(Net(), backend="eager"), torch.compile(fabric.setup(Net()), backend="eager")):
        fabric.load("a.ckpt", {"model": target})
        assert same(target, partly)
    torch.save(torch.compile(Net(2), backend="eager").state_dict(), "raw.pt")
    fabric.load_raw("raw.pt", partly)
    assert same(partly, Net(2))


def test_unwrapping_nested_objects():
    fabric, net, loader = Fabric(accelerator="cpu"), Net(), DataLoader(X)
    original = sgd(net)
    wrapped = {"pair": fabric.setup(net, original), "data": [fabric.setup_dataloaders(loader), 3]}
    assert all(map(is_wrapped, (*wrapped["pair"], wrapped["data"][0]))) and not is_wrapped(net)
    assert _unwrap_objects(wrapped) == {"pair": (net, original), "data": [loader, 3]}


@pytest.mark.cpu_only("it gives the module host tensors")
def test_nested_state_is_restored_in_place():
    def build(seed):
        net = Net(seed)
        model, optimizer = fabric.setup(net, sgd(net, momentum=seed / 10))
        return {"gan": {"parts": [model, optimizer], "step": seed}, "epoch": seed, "config": {"seed": seed}}

    fabric = Fabric(accelerator="cpu")
    saved, state = build(1), build(2)
    saved["gan"]["note"] = saved["other"] = "unused"
    fabric.save("a.ckpt", saved)
    (model, optimizer), config = state["gan"]["parts"], state["config"]
    assert fabric.load("a.ckpt", state) == {"other": "unused", "gan": {"note": "unused"}}
    assert state == {"gan": {"parts": [model, optimizer], "step": 1}, "epoch": 1, "config": {"seed": 1}}
    assert same(model, Net(1)) and optimizer.param_groups[0]["momentum"] == 0.1 and config == {"seed": 1}

    fresh = build(3) | {"epochs": 3}
    with pytest.raises(KeyError, match="Did you mean 'epoch'"):
        fabric.load("a.ckpt", fresh)
    assert same(fresh["gan"]["parts"][0], Net(3))
    fabric.load("a.ckpt", fresh, strict=False)
    assert (fresh["epoch"], fresh["epochs"]) == (1, 3)


def test_saving_through_a_filter():
    fabric = Fabric(accelerator="cpu")
    fabric.save("a.ckpt", {"model": Net(), "step": 3}, filter={"model": lambda name, _: "0.weight" in name})
    assert list(fabric.load("a.ckpt")["model"]) == ["layers.0.weight"]


class Noisy(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index, torch.rand(2) + np.random.rand() + random.random()


def train(fabric, save_at=None, resume=False, **options):
    """Three epochs with validation. Returns the sample ids of each step from the start or the resume, and a weight."""
    fabric.seed_everything(99 if resume else 1, verbose=False)
    net = nn.Sequential(nn.Linear(2, 8), nn.Dropout(), nn.Linear(8, 1))
    model, optimizer = fabric.setup(net, sgd(net, momentum=0.5))
    fabric.seed_everything(1, verbose=False)
    loaders = DataLoader(Noisy(), 2, shuffle=True, **options), DataLoader(Noisy(), 6)
    loader, validation = fabric.setup_dataloaders(*loaders)
    state = {"model": model, "optimizer": optimizer, "data": [validation, loader], "epoch": 0, "step": 0}
    if resume:
        fabric.load("run.ckpt", state)
    seen = {}
    while state["epoch"] < 3:
        for ids, x in loader:
            optimizer.zero_grad()
            fabric.backward(model(x).square().mean())
            optimizer.step()
            state["step"] += 1
            seen[state["step"]] = ids.tolist()
            if state["step"] == save_at:
                fabric.save("run.ckpt", state)
        list(validation)
        state["epoch"] += 1
        if (state["epoch"], "end") == save_at:
            fabric.save("run.ckpt", state)
    return seen, net[0].weight.tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("save_at", "options"),
    [
        *[(save_at, {}) for save_at in (2, 6, 9, (1, "end"))],
        (9, {"num_workers": 2}),
        (9, {"num_workers": 1, "persistent_workers": True}),
        ((2, "end"), {"num_workers": 1, "persistent_workers": True}),
    ],
)
def test_a_saved_loader_resumes_exactly(save_at, options):
    whole, weights = train(Fabric(accelerator="cpu"), save_at, **options)
    rest, resumed = train(Fabric(accelerator="cpu"), resume=True, **options)
    done = save_at if isinstance(save_at, int) else save_at[0] * 6
    assert rest == {step: ids for step, ids in whole.items() if step > done} and resumed == weights


@pytest.mark.parametrize(("save_at", "ranks"), [(4, 2), ((1, "end"), 2), (1, 3), (3, 3)])
def test_loaders_resume_exactly_on_several_ranks(on_ranks, save_at, ranks):
    for whole, rest in on_ranks(lambda fabric: (train(fabric, save_at), train(fabric, resume=True)), ranks):
        assert rest[1] == whole[1] and rest[0].items() < whole[0].items()


def test_an_epoch_resumed_on_fewer_ranks_sees_each_sample_once(on_ranks):
    before = [index for seen, _ in on_ranks(lambda fabric: train(fabric, 4)) for index in seen[4]]
    with pytest.warns(UserWarning, match="2 processes"):
        seen, _ = train(Fabric(accelerator="cpu"), resume=True)
    assert sorted(before + [index for step in range(5, 9) for index in seen[step]]) == list(range(12))


@pytest.mark.cpu_only("it names the CPU")
def test_each_pass_is_a_new_epoch_unless_the_program_chooses():
    def order(epoch):
        sampler = DistributedSampler(range(8), 1, 0)
        sampler.set_epoch(epoch)
        return list(sampler)

    sampler = DistributedSampler(range(8), 1, 0)
    sampler.set_epoch(3)
    loader = Fabric(accelerator="cpu").setup_dataloaders(DataLoader(range(8), sampler=sampler))
    assert (len(loader), loader.batch_size, loader.device) == (8, 1, torch.device("cpu"))
    for chosen, expected in ((None, 3), (None, 4), (4, 4), (0, 0), (0, 0), (None, 1)):
        if chosen is not None:
            loader.sampler.set_epoch(chosen)
        assert [int(batch) for batch in loader] == order(expected)
    assert list(pickle.loads(pickle.dumps(sampler))) == order(1)


def test_passes_over_one_loader_can_overlap():
    loader = Fabric(accelerator="cpu").setup_dataloaders(DataLoader(range(2)))
    assert [(int(a), int(b)) for a in loader for b in loader] == [(0, 0), (0, 1), (1, 0), (1, 1)]


def test_ranks_share_the_data(on_ranks):
    def run(fabric):
        shared = fabric.setup_dataloaders(DataLoader(range(4), 4))
        whole = fabric.setup_dataloaders(DataLoader(range(4), 4), use_distributed_sampler=False)
        return next(iter(shared)).tolist(), next(iter(whole)).tolist()

    assert on_ranks(run) == [([0, 2], [0, 1, 2, 3]), ([1, 3], [0, 1, 2, 3])]


class Recorder:
    def __init__(self):
        self.calls = []

    def log_metrics(self, metrics, step):
        self.calls.append((metrics, step))

    def hook(self, first, second=None):
        self.calls.append((first, second))


def test_callbacks_and_loggers():
    recorder = Recorder()
    fabric = Fabric(accelerator="cpu", callbacks=[recorder, object()], loggers=recorder)
    fabric.call("hook", 1, second=2, not_taken=3)
    fabric.log("loss", torch.tensor([0.5]), step=7)
    assert recorder.calls == [(1, 2), ({"loss": 0.5}, 7)] and fabric.logger is recorder
    with pytest.raises(ValueError, match="'loss' has 2 elements"):
        fabric.log("loss", torch.ones(2))


@pytest.mark.cpu_only("it gives the module host tensors")
def test_a_lightning_module_under_fabric():
    class Module(fulmen.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, x):
            self.manual_backward(self.net(x).mean())
            self.optimizers().step()
            self.log("rank", self.global_rank)

        def on_custom_event(self, value):
            self.event = value

    recorder, module = Recorder(), Module()
    fabric = Fabric(accelerator="cpu", loggers=recorder)
    model, _ = fabric.setup(module, sgd(module))
    model.training_step(X)
    fabric.call("on_custom_event", 4)
    assert module.fabric is fabric and module.event == 4 and recorder.calls == [({"rank": 0}, None)]
    assert not same(module.net, Net())


@pytest.mark.slow
def test_the_forms_of_lightning_1_9():
    class Lite(Fabric):
        def run(self, value):
            self.save({"value": value, "model": Net()}, "a.ckpt")
            self.barrier()
            loader = self.setup_dataloaders(DataLoader(range(4)), replace_sampler=False)
            return self.world_size, len(loader), self.load(filepath="a.ckpt")["value"]

    assert Lite("cpu", "ddp_fork", 2).run(5) == (2, 4, 5)


def test_plugins_written_for_fabric():
    calls = []

    class OwnPrecision(Precision):
        def pre_backward(self, tensor, module):
            calls.append("pre_backward")

        def optimizer_step(self, optimizer, **kwargs):
            calls.append(("step", kwargs))
            return super().optimizer_step(optimizer, **kwargs)

    class OwnStrategy(SingleDeviceStrategy):
        def backward(self, tensor, module, *args, **kwargs):
            calls.append(("backward", kwargs))
            super().backward(tensor, module, *args, **kwargs)

        def save_checkpoint(self, path, state, storage_options=None, filter=None):
            super().save_checkpoint(path, {**state, "signed": True}, storage_options, filter)

    fabric, net = Fabric(strategy=OwnStrategy(precision=OwnPrecision())), Net()
    model, optimizer = fabric.setup(net, sgd(net))
    fabric.backward(model(X), torch.ones(8, 1), retain_graph=True)
    optimizer.step()
    fabric.save("a.ckpt", {"model": model})
    assert calls == [("backward", {"retain_graph": True}), "pre_backward", ("step", {})]
    assert fabric.load("a.ckpt", {"model": (fresh := Net())}) == {"signed": True} and same(fresh, net)


@pytest.mark.cpu_only("it names the CPU")
def test_data_parallel_wraps_in_one_process():
    strategy = DataParallelStrategy(parallel_devices=[torch.device("cpu")])
    model = strategy.setup_module(Net())
    assert isinstance(model, nn.DataParallel) and torch.equal(model(X), Net()(X))
    assert (strategy.world_size, strategy.distributed_sampler_kwargs, strategy.launcher) == (1, None, None)
    assert strategy.all_reduce({"loss": torch.tensor([1.0, 3.0])}) == {"loss": 2}


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda f: f.setup(f.setup(Net())), ValueError, "Net is set up already"),
        (lambda f: f.setup_optimizers(f.setup_optimizers(sgd(Net()))), ValueError, "SGD is set up already"),
        (lambda f: f.setup_dataloaders(), ValueError, "at least one"),
        (lambda f: f.setup_dataloaders([1]), TypeError, "not list"),
        (lambda f: f.setup_optimizers(sgd(Net().to("meta"))), RuntimeError, "meta device"),
        (lambda f: f.clip_gradients(Net(), sgd(Net())), ValueError, "exactly one"),
        (lambda f: f.clip_gradients(Net(), sgd(Net()), 1, 1), ValueError, "exactly one"),
        (lambda f: f.no_backward_sync(Net()), TypeError, "fabric.setup"),
        (lambda f: f.save("a", {"model": 1}, filter={"modle": bool}), ValueError, "Did you mean 'model'"),
        (lambda f: f.save("a", {"model": 1}, filter={"model": 1}), TypeError, "functions"),
        (lambda f: f.save("a", Net()), TypeError, "dict"),
        (lambda f: f.load("missing.ckpt"), FileNotFoundError, "missing.ckpt"),
        (lambda f: f.launch(lambda: 1), TypeError, "first parameter"),
        (lambda f: Fabric(devices=2, strategy="ddp_fork").launch(), TypeError, "need a function"),
        (lambda f: Fabric(accelerator="cpu", devices=2).setup(Net()), RuntimeError, r"launch\(\)"),
    ],
)
def test_misuse(misuse, error, words):
    with pytest.raises(error, match=words):
        misuse(Fabric(accelerator="cpu"))
