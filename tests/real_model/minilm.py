"""all-MiniLM-L6-v2 on ONNX Runtime."""

import pytest


def load_minilm():
    """A function from texts to their vectors: the mean over each text's tokens."""
    onnxruntime = pytest.importorskip("onnxruntime", reason="run these with `make test-sommelier`")
    import numpy
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")).compile()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), options)

    def embed(text):
        tokens = tokenizer.encode(text)
        ids = numpy.array([tokens.ids], numpy.int64)[:, : sum(tokens.attention_mask)]
        states = model.run(None, {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0})[0]
        return states[0].mean(axis=0).tolist()

    return lambda texts: [embed(text) for text in texts]
