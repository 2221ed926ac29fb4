"""llama.cpp through llama-cpp-python, less that binding's own work for each token."""

import ctypes

import click
import llama_cpp
from llama_cpp import _ggml

_ERROR_LEVEL = 4


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


@llama_cpp.llama_log_callback
def _log_errors(level, text, _):
    if level == _ERROR_LEVEL:
        click.echo(text, err=True, nl=False)


def _experts_on_host(layers):
    host_memory = _ggml.libggml.ggml_backend_cpu_buffer_type
    host_memory.restype = ctypes.c_void_p
    patterns = [rf"blk\.{layer}\.ffn_(up|down|gate)_exps".encode() for layer in range(layers)]
    return (_Override * (layers + 1))(*((pattern, host_memory()) for pattern in patterns))


class PeerModel:
    """The first `host_layers` keep their experts in host memory, pinned unless `mapped`."""

    def __init__(self, path, device, host_layers=0, mapped=False):
        llama_cpp.llama_log_set(_log_errors, None)
        llama_cpp.llama_backend_init()
        if device != "cpu" and not llama_cpp.llama_supports_gpu_offload():
            raise click.UsageError("This llama-cpp-python is for the CPU alone. Build it again.")
        self._overrides = _experts_on_host(host_layers)
        settings = llama_cpp.llama_model_default_params()
        settings.n_gpu_layers = 0 if device == "cpu" else 999
        if host_layers:
            settings.tensor_buft_overrides = ctypes.addressof(self._overrides)
        if host_layers and not mapped:
            settings.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
        self.handle = llama_cpp.llama_model_load_from_file(bytes(path), settings)
        if not self.handle:
            raise click.ClickException(f"llama.cpp cannot load {path}.")

    def close(self):
        llama_cpp.llama_model_free(self.handle)


class Peer:
    """A context with Session's methods. The CPU computes `cpu_share` of its cache's misses."""

    def __init__(self, model, context, batch_size, threads, cache_bytes=0, cpu_share=0.0):
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_outputs_max = context, 1
        settings.n_batch = settings.n_ubatch = self._batch = batch_size
        settings.n_threads = settings.n_threads_batch = threads
        settings.moe_cache_size, settings.moe_cache_cpu_share = cache_bytes, cpu_share
        self._context = llama_cpp.llama_init_from_model(model.handle, settings)
        if not self._context:
            raise click.ClickException("llama.cpp cannot make a context with these settings.")

    def reset(self):
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)

    def eval(self, ids):
        for first in range(0, len(ids), self._batch):
            piece = ids[first : first + self._batch]
            tokens = (llama_cpp.llama_token * len(piece))(*piece)
            batch = llama_cpp.llama_batch_get_one(tokens, len(piece))
            if status := llama_cpp.llama_decode(self._context, batch):
                raise RuntimeError(f"llama_decode returned {status}")
        llama_cpp.llama_get_logits_ith(self._context, -1)  # which waits for them

    def close(self):
        llama_cpp.llama_free(self._context)
