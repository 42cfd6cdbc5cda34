"""Downloads SmolLM2-135M-Instruct and writes it in llama.cpp's format."""

import json

import gguf
import huggingface_hub
import numpy
import safetensors

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_gguf(target):
    config = read_json("config.json")
    partial = target.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, arch="llama")
    add_shape(writer, config)
    add_tokenizer(writer, read_json("tokenizer.json"), config)
    add_weights(writer, config)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    partial.replace(target)


def read(name):
    with open(huggingface_hub.hf_hub_download(REPOSITORY, name), "rb") as file:  # noqa: PTH123
        return file.read()


def read_json(name):
    return json.loads(read(name))


def add_shape(writer, config):
    setters = {
        "num_hidden_layers": writer.add_block_count,
        "hidden_size": writer.add_embedding_length,
        "intermediate_size": writer.add_feed_forward_length,
        "num_attention_heads": writer.add_head_count,
        "num_key_value_heads": writer.add_head_count_kv,
        "max_position_embeddings": writer.add_context_length,
        "rope_theta": writer.add_rope_freq_base,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
    }
    for key, add in setters.items():
        add(config[key])


def add_tokenizer(writer, tokenizer, config):
    by_number = {number: token for token, number in tokenizer["model"]["vocab"].items()}
    kinds = [gguf.TokenType.NORMAL] * len(by_number)
    for added in tokenizer["added_tokens"]:
        kinds[added["id"]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([by_number[number] for number in range(len(by_number))])
    writer.add_token_types(kinds)
    writer.add_token_merges(
        [" ".join(pair) if isinstance(pair, list) else pair for pair in tokenizer["model"]["merges"]]
    )
    writer.add_add_bos_token(False)
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])


def add_weights(writer, config):
    gguf_names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for name, tensor in sorted(safetensors.deserialize(read("model.safetensors"))):
        layer = name.removesuffix(".weight")
        values = from_bfloat16(tensor)
        if layer.endswith(("q_proj", "k_proj")):
            values = values[rotary_order(len(values), head_size)]
        is_norm = values.ndim == 1
        writer.add_tensor(f"{gguf_names[layer]}.weight", values if is_norm else values.astype("float16"))


def from_bfloat16(tensor):
    """A bfloat16 is the upper half of a float32."""
    assert tensor["dtype"] == "BF16"
    halves = numpy.frombuffer(tensor["data"], "<u2")
    return (halves.astype("<u4") << 16).view("<f4").reshape(tensor["shape"])


def rotary_order(rows, head_size):
    """Hugging Face rotates row i of a head with row i + half; llama.cpp wants the two side by side."""
    half = head_size // 2
    return [head + i + side for head in range(0, rows, head_size) for i in range(half) for side in (0, half)]
