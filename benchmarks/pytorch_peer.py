"""PyTorch's side: eager, or with torch.compile and, on CUDA, the whole step in one graph."""

import torch
from torch.nn import functional as F

from benchmarks.pytorch_models import MODELS
from benchmarks.real_models import WithLoss, as_torch
from benchmarks.real_workloads import MAX_GRADIENT_NORM, RealModel
from benchmarks.workloads import BETAS, LEARNING_RATE, WEIGHT_DECAY

STEPS_BEFORE_CAPTURE = 3  # in which PyTorch compiles, tunes and makes the optimizer's state
AUTOCAST_TYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "mixed": torch.bfloat16}


class Training:
    """A model, its optimizer and one batch. `worker` describes the methods."""

    def __init__(self, workload, batch, device, compiled, precision):
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.benchmark = True
        # Many steps on one batch drive gradients toward subnormals, which are slow on a CPU.
        torch.set_flush_denormal(True)
        torch.manual_seed(0)
        self._device, self._is_compiled = device, compiled
        self.precision = precision
        self._is_graphed = compiled and device == "cuda"

        self._is_real = isinstance(workload, RealModel)
        model = WithLoss(workload) if self._is_real else MODELS[type(workload)](workload)
        self._model = model = model.to(device, memory_format=torch.channels_last)
        self._optimizer = torch.optim.AdamW(
            model.parameters(),
            LEARNING_RATE,
            BETAS,
            weight_decay=WEIGHT_DECAY,
            fused=True,
            capturable=self._is_graphed,
        )
        self._scaler = torch.amp.GradScaler(device, enabled=precision == "f16")
        self._data = [x.to(device) for x in as_torch(workload.data(batch))]
        if self._is_real:  # the other workloads' pictures have their channels last already
            last = torch.channels_last
            self._data = [x.to(memory_format=last) if x.ndim == 4 else x for x in self._data]

        def loss_of(*batch):
            # A CUDA graph cannot hold autocast's cache of weights.
            half = AUTOCAST_TYPES.get(self.precision)
            with torch.autocast(device, half, enabled=half is not None, cache_enabled=False):
                if self._is_real:
                    return model(*batch)
                return F.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())

        self._loss_of = torch.compile(loss_of) if compiled else loss_of
        self.step = self._plain_step
        if self._is_graphed:
            self._stream, self._steps_taken = torch.cuda.Stream(), 0
            self.step = self._step_before_capture

    def _in_our_layout(self, tensor):
        """A view with a convolution's channels last. An imported model keeps PyTorch's layouts."""
        return tensor.permute(0, 2, 3, 1) if tensor.ndim == 4 and not self._is_real else tensor

    def _plain_step(self):
        self._optimizer.zero_grad()
        loss = self._loss_of(*self._data)
        self._scaler.scale(loss).backward()
        if self._is_real:
            self._scaler.unscale_(self._optimizer)
            torch.nn.utils.clip_grad_norm_(self._model.parameters(), MAX_GRADIENT_NORM)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        return loss.detach()

    def _step_before_capture(self):
        """A step off the default stream, as capture demands. The last one captures the graph."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            loss = self._plain_step()
        torch.cuda.synchronize()
        self._steps_taken += 1
        if self._steps_taken == STEPS_BEFORE_CAPTURE:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._graph_loss = self._plain_step()
            self.step = self._replayed_step
        return loss

    def _replayed_step(self):
        self._graph.replay()
        return self._graph_loss

    def wait(self, loss):
        return loss.item()

    def rest(self):
        if self._device == "cuda":
            torch.cuda.empty_cache()

    @torch.no_grad()
    def restart(self, weights):
        # In place, because a CUDA graph holds the addresses.
        for name, parameter in self._model.named_parameters():
            self._in_our_layout(parameter).copy_(torch.from_numpy(weights[name]))
            for tensor in self._optimizer.state[parameter].values():
                tensor.zero_()

    def first_moments(self):
        return {
            name: self._in_our_layout(self._optimizer.state[x]["exp_avg"]).cpu().numpy().copy()
            for name, x in self._model.named_parameters()
        }

    def change_precision(self, precision):
        """For an eager step, to "f32" or "f64". The optimizer's state is lost."""
        self.precision = precision
        self._scaler = torch.amp.GradScaler(self._device, enabled=False)
        if precision == "f64":
            torch.backends.cudnn.benchmark = False
            self._model.double()
            self._optimizer.state.clear()
            self._data = [x.double() if x.is_floating_point() else x for x in self._data]

    def describe(self):
        settings = ["fused AdamW", "channels last"]
        if self.precision in AUTOCAST_TYPES:
            settings.append(f"autocast to {AUTOCAST_TYPES[self.precision]}")
        if self._scaler.is_enabled():
            settings.append("GradScaler")
        if self._is_compiled:
            settings.append("torch.compile")
        if self._is_graphed:
            settings.append("one CUDA graph")
        if self._device == "cuda":
            hardware = torch.cuda.get_device_name()
            peak = torch.cuda.max_memory_allocated()
            settings += ["cuDNN benchmark", "no TF32"]
        else:
            hardware, peak = f"{torch.get_num_threads()} threads", None
            settings.append("subnormals flushed")
        return {
            "hardware": hardware,
            "software": f"PyTorch {torch.__version__}",
            "settings": ", ".join(settings),
            "peak_device_bytes": peak,
        }
