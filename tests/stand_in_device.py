"""A device for machines without a GPU. Its tensors hold real values, and it refuses what CUDA refuses."""

from collections import Counter
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from backbones.kernels.tape.recording import shape_depends_on_values
from backbones.kernels.torch_private import tensors_in
from range_e3.inference import predictor

NAME = "lazy"  # every build of torch knows this kind of device, and nothing else here uses it
aten = torch.ops.aten
COPIES = {aten._to_copy.default, aten.copy_.default}
TAKE_INDICES_FROM_THE_HOST = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default}
TELL_THE_HOST = {aten._local_scalar_dense.default, aten.equal.default}

traffic = Counter()  # the host's "uploads" and "waits"


class OnDevice(torch.Tensor):
    """Torch sees it on the stand-in, and its values are those of the tensor `on_cpu`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, on_cpu):
        place = (on_cpu.shape, on_cpu.stride(), on_cpu.storage_offset())
        tensor = cls._make_wrapper_subclass(cls, *place, dtype=on_cpu.dtype, device=f"{NAME}:0")
        tensor.on_cpu = on_cpu
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        return run(operation, arguments, options or {})

    def __repr__(self):
        return f"OnDevice({self.on_cpu})"

    def __format__(self, specification):
        return format(self.cpu(), specification)

    def __deepcopy__(self, memo):
        twin = self.detach().clone()
        is_weight = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(twin, self.requires_grad) if is_weight else twin.requires_grad_(self.requires_grad)

    def __getitem__(self, index):
        return super().__getitem__(without_lists(index))

    def __setitem__(self, index, value):
        if not isinstance(value, torch.Tensor):
            value = self.new_full((), value)
        super().__setitem__(without_lists(index), value)

    def new_tensor(self, data, dtype=None):
        return torch.tensor(data, dtype=dtype or self.dtype, device=self.device)

    def numpy(self):
        raise TypeError(f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() first.")

    def tolist(self):
        return self.cpu().tolist()


class DeviceGenerator(torch.Generator):
    """It draws the CPU's numbers, but belongs to one device as CUDA's does."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls) if is_stand_in(device) else CpuGenerator(device)


CpuGenerator = torch.Generator


def is_stand_in(device):
    return device is not None and torch.device(device).type == NAME


def without_lists(index):
    """Torch would copy a list of indices to the device below every mode."""
    if isinstance(index, tuple):
        return tuple(map(without_lists, index))
    return torch.tensor(index, device=NAME) if isinstance(index, list) else index


def each_tensor(function, value):
    """As torch's `tree_map`, in a fraction of its time."""
    if isinstance(value, torch.Tensor):
        return function(value)
    return type(value)([each_tensor(function, item) for item in value]) if type(value) in (list, tuple) else value


def run(operation, arguments, options):
    """Do on the CPU what is asked of the stand-in."""
    on_device, on_host = [], []

    def unwrapped(tensor):
        if isinstance(tensor, OnDevice):
            on_device.append(tensor)
            return tensor.on_cpu
        on_host.append(tensor)
        return tensor

    host_arguments = each_tensor(unwrapped, arguments)
    host_options = {name: each_tensor(unwrapped, value) for name, value in options.items()}
    target = options.get("device")
    if not on_device and not is_stand_in(target):
        return operation(*arguments, **options)

    ends_on_device = target is None or is_stand_in(target)
    if target is not None:
        host_options["device"] = torch.device("cpu")
    if operation == aten.copy_.default:
        ends_on_device = isinstance(arguments[0], OnDevice)
    if on_host and operation in COPIES:
        traffic["uploads" if ends_on_device else "waits"] += 1
    elif on_host and target is None:
        refuse_mixed_devices(operation, arguments, on_host)
    elif (
        shape_depends_on_values(operation, [tensor.on_cpu for tensor in on_device])
        or operation in TELL_THE_HOST
        or (operation in COPIES and not ends_on_device)
    ):
        traffic["waits"] += 1

    results = operation(*host_arguments, **host_options)
    if not ends_on_device:
        return results
    if operation._schema.is_mutable:
        given = {id(tensor.on_cpu): tensor for tensor in on_device}
        return each_tensor(lambda result: given[id(result)], results)
    return each_tensor(OnDevice, results)


def refuse_mixed_devices(operation, arguments, on_host):
    """Besides what it copies, CUDA takes two things from the host: a single number, and the indices of `x[index]`."""
    if operation in TAKE_INDICES_FROM_THE_HOST:
        on_host = [tensor for tensor in on_host if not any(tensor is index for index in arguments[1])]
    writes_to_host = operation._schema.is_mutable and any(tensor is arguments[0] for tensor in on_host)
    if writes_to_host or any(tensor.ndim for tensor in on_host):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got {NAME}:0 and cpu.")


class Factories(TorchDispatchMode):
    """Sees the operations that make a tensor on the stand-in without reading one there."""

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        return run(operation, arguments, options or {})


def built_on_the_host(build):
    """Torch fills a tensor from a list or an array below every mode."""

    def built(data, *arguments, device=None, **options):
        if not is_stand_in(device):
            return build(data, *arguments, device=device, **options)
        return build(data, *arguments, **options).to(device)

    return built


def with_its_own_generator(draw):
    def drawn(*shape, generator=None, device=None, **options):
        if generator is not None and isinstance(generator, DeviceGenerator) != is_stand_in(device):
            raise RuntimeError(f"Expected a generator for the device {device}.")
        return draw(*shape, generator=generator, device=device, **options)

    return drawn


@contextmanager
def stand_in():
    """Within it, `NAME` is a device."""
    with (
        Factories(),
        torch.autograd.set_multithreading_enabled(False),
        mock.patch("torch.optim.optimizer._get_fused_kernels_supported_devices", lambda: ["cpu", NAME]),
        mock.patch("torch.Generator", DeviceGenerator),
        mock.patch("torch.randn", with_its_own_generator(torch.randn)),
        mock.patch("torch.tensor", built_on_the_host(torch.tensor)),
        mock.patch("torch.as_tensor", built_on_the_host(torch.as_tensor)),
    ):
        yield NAME


class ImitatedGraph(TorchDispatchMode):
    """As `torch.cuda.CUDAGraph`, it repeats the operations that it saw on the memory that they had, without Python."""

    def capture_begin(self, pool, capture_error_mode):
        self.steps = []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def pool(self):
        return None

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        results = operation(*arguments, **options or {})
        self.steps.append((operation, arguments, options or {}, results))
        return results

    def replay(self):
        with torch.no_grad():
            for operation, arguments, options, results in self.steps:
                if not operation.is_view and torch.Tag.inplace_view not in operation.tags:
                    repeated = operation(*arguments, **options)
                    for kept, new in zip(tensors_in(results), tensors_in(repeated), strict=True):
                        kept.copy_(new)


def imitate_graphs(monkeypatch):
    """Let the stand-in take a GPU's way through the predictor and the trainer."""
    monkeypatch.setattr("torch.cuda.CUDAGraph", ImitatedGraph)
    monkeypatch.setattr("torch.cuda.device", nullcontext)
    monkeypatch.setattr("torch.cuda.stream", nullcontext)
    monkeypatch.setattr("backbones.kernels.tape.graph._capturing_stream", lambda device: None)
    monkeypatch.setattr("backbones.kernels.torch_private.release_cublas_workspaces", lambda: None)
    for table in (predictor.MOST_PAIRS, predictor.MOST_TABULATED_PAIRS, predictor.PAIR_STEPS):
        monkeypatch.setitem(table, NAME, table["cuda"])


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The stand-in, and a GPU if there is one."""
    if request.param == "cuda":
        yield torch.device("cuda", torch.cuda.current_device())
    else:
        with stand_in():
            yield torch.device(NAME, 0)
