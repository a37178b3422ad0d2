"""Loads a checkpoint's weights, and picks the runner for them.

The GPU's modules need Triton and the CPU's kernels need Numba, so each is imported only once it has been picked.
"""

import copy
from typing import Any, NamedTuple

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from decoding.batch import Runner
from decoding.model.config import context_length, read_config
from decoding.model.cpu.prepare import check_int8, has_kernel_layers, use_kernels
from decoding.model.devices import choose_device, limit_threads
from decoding.model.eager.prepare import pack_for_cpu
from decoding.model.eager.runner import EagerRunner
from decoding.model.errors import UnsupportedModelError
from decoding.model.gpu.memory import MIN_POOL_TOKENS, check_card, check_pool, eager_pool_bytes
from decoding.model.layers.attention_hook import ATTENTION_NAME
from decoding.model.layers.fused import Operations, fuse_modules
from decoding.model.layers.kv_cache import least_token_bytes
from decoding.model.layers.recurrent import is_recurrent, wrap_mixers
from decoding.model.layers.support import check_layers, keep_text_part
from decoding.model.memory import check_host, gibibytes, host_pool_bytes, weight_bytes
from decoding.model.miniature import build_miniature
from decoding.model.parity import check_parity, is_verified
from decoding.model.settings import CpuMode, ModelSettings


class LoadedRunner(NamedTuple):
    runner: Runner
    max_num_seqs: int
    max_step_tokens: int
    device_name: str


class ModelLoader:
    """Making one reads only config.json, and refuses what cannot run. So a refusal comes before the download."""

    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self._device = choose_device(settings.device)
        limit_threads()
        config = read_config(settings)
        max_length = context_length(config, settings.max_length)
        self._auto_class = _auto_class(config, settings.trusts_remote_code)
        outline = self._build_outline(config)
        check_layers(outline)
        self._check_memory(outline, config.dtype)
        if not is_verified(outline):
            self._compare_with_transformers(config, outline.dtype, max_length)
        if settings.cpu_mode == "int8":
            check_int8(outline, self._device)

    def load_runner(self, num_tokens: int) -> LoadedRunner:
        """`num_tokens` is the vocabulary's length. Call this on the thread that will run the steps."""
        return start_runner(self.load_model(), num_tokens, self._settings)

    def load_model(self) -> Any:
        """transformers' causal language model, prepared for its device."""
        model, report = self._auto_class.from_pretrained(
            self._settings.name,
            dtype=self._settings.dtype,
            attn_implementation=ATTENTION_NAME,
            trust_remote_code=self._settings.trusts_remote_code,
            output_loading_info=True,
        )
        keep_text_part(model)
        # transformers fills missing weights with random numbers, and only logs it.
        if missing := sorted(model.state_dict().keys() & report["missing_keys"]):
            raise ValueError(f"its checkpoint lacks {len(missing)} of the model's weights, such as {missing[0]}")
        prepare_model(model, self._device, self._settings.cpu_mode)
        return model

    def _build_outline(self, config: Any) -> Any:
        """The text part of the model, without weights."""
        settings, config = self._settings, copy.deepcopy(config)  # transformers writes the dtype into it
        dtype = config.dtype if settings.dtype == "auto" else settings.dtype
        try:
            with torch.device("meta"):
                model = self._auto_class.from_config(
                    config,
                    dtype=dtype,
                    attn_implementation=ATTENTION_NAME,
                    trust_remote_code=settings.trusts_remote_code,
                )
        except Exception as error:  # an odd config or a missing package can fail in any way
            if error.args == (ATTENTION_NAME,):  # older code looks its attention class up by that name
                raise UnsupportedModelError("it does not use transformers' attention interface") from error
            raise UnsupportedModelError(f"transformers cannot build it from its config: {error!r}") from error
        keep_text_part(model)
        return model

    def _check_memory(self, outline: Any, stored_dtype: torch.dtype | None) -> None:
        settings = self._settings
        pool_bytes, min_tokens = settings.kv_cache_bytes, settings.max_length or 1
        if self._device.type == "cuda":
            check_card(outline, self._device)
            check_pool(outline, settings.gpu_memory_utilization, pool_bytes, min_tokens)
            if stored_dtype not in (
                None,
                outline.dtype,
            ):  # converted on the host; otherwise their files are only mapped
                check_host(weight_bytes(outline))
        else:
            check_host(weight_bytes(outline), pool_bytes)
            pool_bytes = host_pool_bytes(pool_bytes)
        if pool_bytes and (needed := min_tokens * least_token_bytes(outline)) > pool_bytes:
            raise ValueError(
                f"the KV pool gets {gibibytes(pool_bytes)}, but {min_tokens} tokens take {gibibytes(needed)} or more; "
                "raise --kv-cache-memory-bytes or lower --max-model-len"
            )

    def _compare_with_transformers(self, config: Any, dtype: torch.dtype, max_length: int) -> None:
        try:
            miniature = build_miniature(config, max_length, self._build_outline)
            check_parity(miniature, dtype, lambda model: prepare_model(model, torch.device("cpu"), "plain"))
        except Exception as error:  # unknown code can fail in any way
            raise UnsupportedModelError(
                f"'{config.model_type}' is not supported, as a small copy of it does not match transformers: {error}"
            ) from error


def prepare_model(model: Any, device: torch.device, cpu_mode: CpuMode = "kernels") -> None:
    """Swaps in the modules for this device, and moves the weights there."""
    wrap_mixers(model)
    model.eval().requires_grad_(False)
    if device.type == "cuda":
        from decoding.model.gpu.layers import prepare_for_gpu

        prepare_for_gpu(model, device)
        return
    fuse_modules(model, Operations(), device)
    use_kernels(model, cpu_mode)
    pack_for_cpu(model)


def start_runner(model: Any, num_tokens: int, settings: ModelSettings) -> LoadedRunner:
    """The runner for a prepared model."""
    device = model.get_input_embeddings().weight.device
    is_cuda = device.type == "cuda"
    max_num_seqs, max_step_tokens = settings.step_limits(torch.cuda.mem_get_info(device)[1] if is_cuda else None)
    runner: Runner
    if is_cuda and not is_recurrent(model):
        runner = _gpu_runner(model, num_tokens, settings, max_num_seqs, max_step_tokens)
    elif is_cuda:
        # These steps are not profiled, so they keep the CPU's small size.
        max_num_seqs, max_step_tokens = settings.step_limits(None)
        pool_bytes = eager_pool_bytes(model, settings.gpu_memory_utilization, settings.kv_cache_bytes)
        runner = EagerRunner(model, num_tokens, pool_bytes)
    elif has_kernel_layers(model):
        from decoding.model.cpu.runner import KernelRunner

        runner = KernelRunner(model, num_tokens, host_pool_bytes(settings.kv_cache_bytes))
    else:
        runner = EagerRunner(model, num_tokens, host_pool_bytes(settings.kv_cache_bytes))
    return LoadedRunner(runner, max_num_seqs, max_step_tokens, str(device))


def _gpu_runner(
    model: Any, num_tokens: int, settings: ModelSettings, max_num_seqs: int, max_step_tokens: int
) -> Runner:
    from decoding.model.gpu import start

    max_length = context_length(model.config, settings.max_length)
    gpu_settings = start.GpuSettings(
        max_length,
        max_step_tokens,
        max_num_seqs,
        settings.gpu_memory_utilization,
        settings.kv_cache_bytes,
        min_pool_tokens=settings.max_length or min(max_length, MIN_POOL_TOKENS),
    )
    return start.start_runner(model, num_tokens, gpu_settings)


def _auto_class(config: Any, trusts_remote_code: bool) -> Any:
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    if trusts_remote_code:
        return AutoModelForCausalLM
    raise UnsupportedModelError(f"'{config.model_type}' is not a decoder-only language model")
