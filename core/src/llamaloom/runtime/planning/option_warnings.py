"""Warnings of options that have no effect on a plan, and remedies for one that does not fit."""

import re
from collections.abc import Iterator

from ... import nn
from ...config.options import DeviceOptions, LoadOptions
from ...errors import did_you_mean
from ...modelfile import ModelFile
from .devices import Machine
from .plan import Plan


def ineffective_options(
    plan: Plan, file: ModelFile, machine: Machine, options: LoadOptions
) -> Iterator[str]:
    yield from _of_config(plan.model.config, plan.model.architecture, options)
    layers, keys, values = plan.kv_cache.attentions, options.cache_type_k, options.cache_type_v
    chosen = "cache_type_v" in options.model_fields_set
    if chosen and keys != values and layers and all(layer.latent for layer in layers):
        yield f"-ctv {values} has no effect: this model's values are part of its keys. Use -ctk."
    if options.expand_weights and not any(p.expanded for p in plan.weights.placements.values()):
        yield "--expand-weights has no effect: no IQ1 to IQ3 or TQ1_0 weight is repacked."
    repacked = any(plan.weights.placements[w].panel for w in plan.weights.parts.experts)
    if options.expert_cache is not None and not repacked:
        yield "--expert-cache has no effect: no experts are repacked for the CPU."
    if options.use_mlock and plan.weights.streams:
        yield "--mlock has no effect on the experts, which are streamed from the file."
    yield from _of_devices(plan, file, machine, options)


def remedies(plan: Plan, options: LoadOptions) -> Iterator[str]:
    """What a user could change, for a plan that does not fit its GPUs."""
    if any(device.lower() != "cpu" for device in options.override_tensor.values()):
        yield "put fewer weights there with --override-tensor"
    if options.split_mode == "tensor":
        yield "use --split-mode layer, which can leave layers on the CPU"
    elif options.n_gpu_layers != "auto":
        yield "let -ngl auto choose the layers"
    if options.tensor_split:
        yield "change --tensor-split"
    if plan.weights.parts.experts:
        yield "move experts with --n-cpu-moe"
    yield "lower the context (-c) or the batch (-ub)"
    if options.split_mode != "tensor" and options.cache_type_k == "f16":
        yield "quantize the KV cache (-ctk q8_0 -ctv q8_0)"


def _of_config(config: nn.Config, architecture: str, options: LoadOptions) -> Iterator[str]:
    prefix, fields = architecture + ".", type(config).model_fields.values()
    known = [prefix + str(field.alias) for field in fields]
    known += [prefix + key for key in config.old_keys]
    for key in options.kv_overrides:
        if key.startswith(prefix) and key not in known:
            hint = did_you_mean(key, known)
            yield f"The override of {key} has no effect: nothing reads it.{hint}"
    scaling = getattr(config, "rope_scaling", None)
    for key in options.config_overrides():
        if ("yarn" in key or "original_context" in key) and scaling != "yarn":
            yield f"The option for {key} has no effect without YaRN. Add --rope-scaling yarn."
        elif key == "rope.scaling.factor" and scaling == "none" and options.rope_freq_scale != 1:
            yield "rope_freq_scale has no effect without scaling. Add --rope-scaling linear."


def _of_devices(
    plan: Plan, file: ModelFile, machine: Machine, options: LoadOptions
) -> Iterator[str]:
    for pattern in options.override_tensor:
        if not any(map(re.compile(pattern).search, file.tensors)):
            yield f"The pattern {pattern!r} of --override-tensor is in no tensor's name."
    if (options.cpu_moe or options.n_cpu_moe) and not plan.weights.parts.experts:
        yield "--cpu-moe and --n-cpu-moe have no effect: the model has no experts."
    for asked in {options.n_threads, options.n_threads_batch}:
        if asked > (most := max(plan.threads.decode, plan.threads.prefill)):
            # ggml's threads spin at barriers, so one that has no CPU stalls all for a time slice.
            yield f"{asked} threads were asked for, but there are CPUs for {most}: using {most}."
    used = plan.usage().get(plan.cpu) if options.n_ctx else None
    if used and machine.free is not None and used.kv_cache > machine.free + machine.swap:
        yield (
            f"A full KV cache would take {used.kv_cache >> 20:,} MiB of the host's memory, and "
            f"{machine.free >> 20:,} MiB are free. It is taken as it fills: lower -c to be safe."
        )
    if plan.uses_gpus:
        layer_devices = plan.weights.layer_devices
        is_partial = plan.cpu in layer_devices
        if options.op_offload and not plan.weights.offloaded and plan.cpu in layer_devices[:-1]:
            yield "--op-offload has no effect: no device here takes batches of this size."
        if options.tensor_split and options.split_mode == "none":
            yield "--tensor-split has no effect with --split-mode none."
        elif options.tensor_split and options.n_gpu_layers == "auto" and is_partial:
            yield "Not all layers fit in the shares of --tensor-split. More may fit without it."
        return
    asked_for = ", ".join(_asking_for_gpus(options, offloads=bool(plan.weights.offloaded)))
    if machine.gpus and options.n_gpu_layers == "auto":
        free = ", ".join(f"{d.name} {room.free >> 20:,} MiB" for d, room in machine.gpus.items())
        limits = "-c, --fit-target, --tensor-split" if options.tensor_split else "-c, --fit-target"
        yield f"No layer fits in the free memory ({free}), given {limits}: using CPU."
    elif asked_for and options.n_gpu_layers == 0:
        yield f"{asked_for} would need a GPU, but n_gpu_layers is 0: using CPU."
    elif asked_for:
        cause = "--device names no GPU" if options.device else "none was found"
        hint = "" if options.device or machine.problems else " Install a GPU's backend."
        yield f"{asked_for} would need a GPU, but {cause}: using CPU.{hint}"


def _asking_for_gpus(options: DeviceOptions, *, offloads: bool) -> Iterator[str]:
    neutral: dict[str, tuple[object, ...]] = {
        "n_gpu_layers": (0, "auto"),
        "rpc": ([],),
        "split_mode": ("none", "layer"),
        "tensor_split": ([],),
        "main_gpu": (0,),
        "fit_target": (None,),
        "op_offload": (None, False, offloads),
    }
    for name, values in neutral.items():
        if (value := getattr(options, name)) not in values:
            yield f"{name}={value}"
    if options.n_gpu_layers == 0 and {n.lower() for n in options.device} - {"none", "cpu"}:
        yield from () if offloads else [f"device={options.device}"]
