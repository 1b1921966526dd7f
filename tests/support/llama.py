"""A real model on loopback: llama.cpp from conda-forge, serving SmolLM2-135M-Instruct."""

import json
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from urllib.error import HTTPError

CACHE = Path(__file__).resolve().parents[2] / ".cache"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class LlamaUnavailable(Exception):
    """llama.cpp or the model cannot be installed on this machine."""


def install_llama_server():
    installed = CACHE / "llama" / "bin" / "llama-server"
    if executable := shutil.which("llama-server") or shutil.which(installed):
        return executable
    installer = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if installer is None:
        raise LlamaUnavailable(
            "there is no llama-server, and no micromamba, mamba or conda to install it with"
        )
    command = [
        installer,
        "create",
        "-q",
        "-y",
        "-p",
        CACHE / "llama",
        "-c",
        "conda-forge",
        "llama.cpp=*=cpu*",
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise LlamaUnavailable(f"llama.cpp did not install: {result.stderr[-300:]}")
    return installed


def download_weights():
    target = CACHE / "smollm2-135m.gguf"
    if not target.exists():
        from huggingface_hub import hf_hub_download

        names = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
        try:
            files = [hf_hub_download(MODEL, name) for name in names]
        except OSError as error:
            raise LlamaUnavailable(f"{MODEL} did not download: {error}") from error
        CACHE.mkdir(exist_ok=True)
        partial = target.with_suffix(".part")
        _convert_to_gguf(Path(files[0]).parent, partial)
        partial.rename(target)
    return target


def _convert_to_gguf(model_directory, target):
    """Convert safetensors to GGUF. No GGUF is published, and llama.cpp's converter needs PyTorch."""
    import gguf
    import ml_dtypes  # noqa: F401  (registers bfloat16 with numpy)
    import numpy as np
    from safetensors.numpy import load_file

    config = json.loads((model_directory / "config.json").read_text())
    vocabulary = json.loads((model_directory / "tokenizer.json").read_text())
    head_size = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(target, "llama")
    for key, setting in {
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "head_count": "num_attention_heads",
        "head_count_kv": "num_key_value_heads",
        "layer_norm_rms_eps": "rms_norm_eps",
        "rope_freq_base": "rope_theta",
    }.items():
        getattr(writer, f"add_{key}")(config[setting])
    ids = {number: token for token, number in vocabulary["model"]["vocab"].items()}
    controls = {token["id"] for token in vocabulary["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([ids[number] for number in range(len(ids))])
    writer.add_token_types(
        [gguf.TokenType.CONTROL if n in controls else gguf.TokenType.NORMAL for n in range(len(ids))]
    )
    gguf.SpecialVocab(model_directory, load_merges=True).add_to_gguf(writer)

    # Hugging Face keeps the two halves of each rotary head apart; llama.cpp interleaves them.
    interleaved = np.arange(head_size).reshape(2, -1).T.ravel()
    tensor_names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(model_directory / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = tensor[np.arange(len(tensor)).reshape(-1, head_size)[:, interleaved].ravel()]
        quantization = gguf.GGMLQuantizationType["Q8_0" if tensor.ndim > 1 else "F32"]
        packed = gguf.quants.quantize(tensor.astype(np.float32), quantization)
        writer.add_tensor(
            tensor_names[name.removesuffix(".weight")] + ".weight", packed, raw_dtype=quantization
        )
    for step in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        step()


@contextmanager
def run_llama_server(log_file, context_tokens=8192):
    """Start llama-server and yield its base URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [
        install_llama_server(),
        "-m",
        download_weights(),
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "-c",
        str(context_tokens),
        "-t",
        "1",
    ]
    with log_file.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            deadline = time.monotonic() + 120
            while True:
                try:
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).close()
                    break
                except OSError as error:
                    if isinstance(error, HTTPError):  # A 503 while the model loads; it owns a socket.
                        error.close()
                    assert server.poll() is None and time.monotonic() < deadline, log_file.read_text()[-1000:]
                    time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()
