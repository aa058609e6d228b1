"""An accelerator with graphs, emulated on the CPU, for the code that otherwise runs only under CUDA.

Its tensors claim the meta device and hold real values. As on CUDA, devices must not be mixed, a graph replays
the recorded operators on the recorded memory, and it freezes everything that Python or the host computed.
"""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from feint import devices, rng
from feint.execution.backends.cuda import recording
from feint.models import classifier
from feint.transforms import patch_placement

aten = torch.ops.aten
DEVICE = torch.device("meta")
INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}
status = SimpleNamespace(calls=None, forbids_synchronization=False, replay_count=0, synchronization_count=0)


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, memory):
        options = {
            "strides": memory.stride(),
            "storage_offset": memory.storage_offset(),
            "dtype": memory.dtype,
        }
        tensor = torch.Tensor._make_wrapper_subclass(cls, memory.shape, device=DEVICE, **options)
        tensor.memory = memory
        return tensor

    def __repr__(self):
        return f"DeviceTensor({self.memory!r})"

    def __format__(self, format_spec):
        return format(self.memory, format_spec)

    def __deepcopy__(self, memo):
        copy = DeviceTensor(self.memory.clone()).requires_grad_(self.requires_grad)
        copy._is_param = getattr(self, "_is_param", False)
        return copy

    def __tensor_flatten__(self):
        return ["memory"], None

    @staticmethod
    def __tensor_unflatten__(tensors, *_):
        return DeviceTensor(tensors["memory"])

    def tolist(self):
        return self.cpu().tolist()

    def new_tensor(self, values):
        return torch.tensor(values, dtype=self.dtype).to(DEVICE)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run_operator(func, args, kwargs or {})


class DeviceGenerator(torch.Generator):
    device = DEVICE


class HostGenerator(torch.Generator):
    def __new__(cls, device=None):
        return super().__new__(cls)


class FactoryMode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return run_operator(func, args, kwargs or {})


def check_devices(func, args, tensors):
    host_tensors = [tensor for tensor in tensors if not isinstance(tensor, DeviceTensor) and tensor.ndim]
    if func in INDEXING:  # indices may be on the host
        host_tensors = [
            one for one in (args[0], *args[2:3]) if not isinstance(one, DeviceTensor) and one.ndim
        ]
    if host_tensors and len(host_tensors) < len(tensors) and func is not aten.copy_.default:
        raise RuntimeError(f"{func} got tensors on two devices")


def is_synchronizing(func, args, outputs_are_on_device):
    if func in INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    is_read = func in (aten._local_scalar_dense.default, aten.equal.default, aten.is_nonzero.default)
    is_dynamic = torch.Tag.dynamic_output_shape in func.tags and func is not aten.one_hot.default
    return is_read or is_dynamic or not outputs_are_on_device


def run_operator(func, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    is_on_device = any(isinstance(tensor, DeviceTensor) for tensor in tensors)
    if not is_on_device and kwargs.get("device") != DEVICE:
        return func(*args, **kwargs)
    # Under `capture_graph`, composite operators arrive whole.
    if func._opname == "to" and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    if is_on_device:
        check_devices(func, args, tensors)
    if kwargs.get("device"):
        is_on_device, kwargs = kwargs["device"] == DEVICE, kwargs | {"device": torch.device("cpu")}
    if is_synchronizing(func, args, is_on_device):
        status.synchronization_count += 1
        if status.forbids_synchronization:
            raise RuntimeError(f"{func} synchronizes")
    raw_args, raw_kwargs = tree_map_only(DeviceTensor, lambda tensor: tensor.memory, (args, kwargs))
    outputs = func(*raw_args, **raw_kwargs)
    if status.calls is not None and not func.is_view:
        status.calls.append((func, raw_args, raw_kwargs, outputs))
    if func._schema.is_mutable and isinstance(outputs, torch.Tensor):
        return next(tensor for tensor in tensors if getattr(tensor, "memory", tensor) is outputs)
    return tree_map_only(torch.Tensor, DeviceTensor, outputs) if is_on_device else outputs


@contextmanager
def forbid_synchronization():
    status.forbids_synchronization = True
    try:
        yield
    finally:
        status.forbids_synchronization = False


def record_graph(recorder, function):
    status.calls = calls = []
    try:
        with rng.seed_generators(0, DEVICE), forbid_synchronization():  # a capture draws no numbers
            output = function()
    finally:
        status.calls = None

    def replay():
        status.replay_count += 1
        with torch.no_grad(), torch._C._DisableTorchDispatch():
            for func, args, kwargs, outputs in calls:
                for old, new in zip(tree_leaves(outputs), tree_leaves(func(*args, **kwargs)), strict=True):
                    if new is not old and new is not None:
                        old.copy_(new)

    return replay, output


@contextmanager
def emulate_accelerator(monkeypatch, has_graphs=True):
    """Make jobs run on the emulated device."""
    generator, create_autocast = DeviceGenerator(), torch.autocast
    module = SimpleNamespace(
        is_available=lambda: False,
        get_rng_state=lambda _: generator.get_state(),
        set_rng_state=lambda state, _: generator.set_state(state),
    )
    status.replay_count = status.synchronization_count = 0

    def create_on_device(create):
        return lambda *args, device=None, **kwargs: create(*args, **kwargs).to(device)

    with monkeypatch.context() as patch:
        patch.setattr(classifier, "get_accelerator", lambda: DEVICE)
        patch.setattr(rng, "get_device_generator", lambda device: generator if device == DEVICE else None)
        patch.setattr(torch, "get_device_module", lambda _: module)
        patch.setattr(torch, "Generator", HostGenerator)
        patch.setattr(torch, "autocast", lambda _, *args, **kwargs: create_autocast("cpu", *args, **kwargs))
        patch.setattr(torch, "tensor", create_on_device(torch.tensor))
        patch.setattr(torch, "as_tensor", create_on_device(torch.as_tensor))
        patch.setattr(recording, "is_supported", lambda device: has_graphs and device == DEVICE)
        patch.setattr(recording, "_use_capture_stream", nullcontext)
        patch.setattr(recording, "_forbid_synchronization", forbid_synchronization)
        patch.setattr(recording.GraphRecorder, "record_graph", record_graph)
        clear_device_caches()
        try:
            with FactoryMode():
                yield status
        finally:
            clear_device_caches()


def clear_device_caches():
    devices.get_constant.cache_clear()
    patch_placement._get_alpha.cache_clear()
