"""DeepSpeed and PyTorch's FSDP2. `worker.py` describes what an engine is."""

import dataclasses
import functools
import gc
import traceback

import torch
import torch.distributed as dist

from peers import torch_models, workload

_ADAMW = {
    "lr": workload.LEARNING_RATE,
    "betas": workload.BETAS,
    "eps": workload.EPSILON,
    "weight_decay": workload.WEIGHT_DECAY,
}


class _Engine:
    def __init__(self, task, rank, folder):
        self.case = case = task.case
        self.gpu = case.platform == "gpu"
        self.device = torch.device("cuda", rank) if self.gpu else torch.device("cpu")
        self.dtype = torch.float32 if case.precision == "fp32" else torch.bfloat16
        self.group = {"init_method": f"file://{folder}/meet", "rank": rank}
        self.group["world_size"] = task.ranks
        self.weights = workload.weights(case.size)
        self._host_batches = workload.batches(case, rank, task.ranks)
        self.about = {"versions": {"torch": torch.__version__}}
        if self.gpu:
            torch.cuda.set_device(self.device)
            torch.set_float32_matmul_precision("high")  # as in JAX

    @functools.cached_property
    def batches(self):
        """For each step, the `(inputs, targets)` of its micro-batches, on the device."""

        def parts(array):
            tensor = torch.from_numpy(array)
            dtype = self.dtype if tensor.is_floating_point() else torch.int64
            return tensor.to(self.device, dtype).chunk(self.case.microbatches)

        return [list(zip(parts(b["inputs"]), parts(b["targets"]))) for b in self._host_batches]

    def step(self, index):
        losses = [self.microstep(*part) for part in self.batches[index % len(self.batches)]]
        return torch.stack(losses).mean()

    def wait(self):
        if self.gpu:
            torch.cuda.synchronize()

    def peak_device_bytes(self):
        return torch.cuda.max_memory_allocated()


class DeepSpeed(_Engine):
    """The eager model under `deepspeed.initialize`, with DeepSpeed's own optimizers."""

    def __init__(self, task, rank, folder):
        super().__init__(task, rank, folder)
        import deepspeed
        from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam

        self._optimizer = DeepSpeedCPUAdam if self.case.offload else FusedAdam
        self.about["versions"]["deepspeed"] = deepspeed.__version__
        self.about["settings"] = self._optimizer.__name__
        try:
            self._optimizer([torch.nn.Parameter(torch.zeros(1))])  # builds its kernel
        except Exception:  # A compiler can fail in any way.
            self.about["build_error"] = traceback.format_exc()[-2000:]
            self.about["settings"] = f"torch's fused AdamW ({self.about['settings']} did not build)"
            self._optimizer = functools.partial(torch.optim.AdamW, fused=True)
        if self.case.tiny:  # A GPU's run does not build the CPU's all-reduce, which takes a minute.
            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        backend = "nccl" if self.gpu else "gloo"
        deepspeed.init_distributed(backend, auto_mpi_discovery=False, **self.group)

    def start(self):
        import deepspeed

        case = self.case
        model = torch_models.build(case.size, self.weights, self.device)
        del self.weights
        # The default of 5e8 elements would allocate far more than a small model needs.
        bucket = min(sum(p.numel() for p in model.parameters()), 500_000_000)
        zero = {
            "stage": case.stage,
            "reduce_bucket_size": bucket,
            "allgather_bucket_size": bucket,
            "overlap_comm": self.gpu,  # A CPU has no second stream to overlap on.
        }
        if case.offload:
            zero["offload_optimizer"] = {"device": "cpu", "pin_memory": self.gpu}
        self.about["config"] = config = {
            "train_micro_batch_size_per_gpu": case.rows,
            "gradient_accumulation_steps": case.microbatches,
            "gradient_clipping": workload.CLIP_NORM,
            "bf16": {"enabled": case.precision == "bf16"},
            "zero_optimization": zero,
            "zero_force_ds_cpu_optimizer": False,
        }
        optimizer = self._optimizer(model.parameters(), **_ADAMW)
        self._engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def microstep(self, inputs, targets):
        loss = self._engine(inputs, targets)
        value = loss.detach().clone()
        self._engine.backward(loss)
        self._engine.step()
        return value

    def save(self, path):
        self._engine.save_checkpoint(str(path))
        return lambda: None


class FSDP2(_Engine):
    """`fully_shard` on each layer. On a GPU each layer and the loss are compiled too."""

    def __init__(self, task, rank, folder):
        super().__init__(task, rank, folder)
        from torch.distributed.device_mesh import init_device_mesh

        case, self._compiles = self.case, task.rehearses
        on_gpu = "cpu:gloo,cuda:nccl" if case.offload or case.checkpoint else "nccl"
        dist.init_process_group(on_gpu if self.gpu else "gloo", **self.group)
        self._mesh = init_device_mesh(self.device.type, (task.ranks,))
        notes = ["fused AdamW", *["torch.compile"] * self._compiles]
        notes += ["weights on the host too"] * case.offload
        self.about["settings"] = ", ".join(notes)
        if self._compiles:
            # Layers share their compiled code, so a step of two layers compiles all of it.
            size = dataclasses.replace(case.size, layers=2)
            self._build(size, workload.weights(size))
            self.step(0)
            self.wait()
            del self._model, self._optimizer
            gc.collect()
            if self.gpu:
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()

    def _build(self, size, weights):
        from torch.distributed import fsdp

        self._model = model = torch_models.build(size, weights, self.device)
        options = {"mesh": self._mesh, "mp_policy": fsdp.MixedPrecisionPolicy(self.dtype)}
        if self.case.offload:
            options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=self.gpu)
        # A rehearsal traces as a GPU's run does, and saves the minutes that C++ kernels take.
        backend = "aot_eager" if self.case.tiny else "inductor"
        compiled = functools.partial(torch.compile, dynamic=False, backend=backend)
        if self._compiles:
            model.loss = compiled(model.loss)
        for layer in model.layers:
            if self._compiles:
                layer.forward = compiled(layer.forward)
            fsdp.fully_shard(layer, reshard_after_forward=self.case.stage == 3, **options)
        # The root's weights are the first that the backward pass needs.
        fsdp.fully_shard(model, reshard_after_forward=False, **options)
        self._optimizer = torch.optim.AdamW(model.parameters(), fused=True, **_ADAMW)

    def start(self):
        self._build(self.case.size, self.weights)
        del self.weights

    def microstep(self, inputs, targets):
        loss = self._model(inputs, targets)
        (loss / self.case.microbatches).backward()
        return loss.detach()

    def step(self, index):
        loss = super().step(index)
        torch.nn.utils.clip_grad_norm_(self._model.parameters(), workload.CLIP_NORM, foreach=True)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss

    def save(self, path):
        from torch.distributed import checkpoint
        from torch.distributed.checkpoint.state_dict import get_state_dict

        state = dict(zip(("model", "optimizer"), get_state_dict(self._model, self._optimizer)))
        return checkpoint.async_save(state, checkpoint_id=path).result
