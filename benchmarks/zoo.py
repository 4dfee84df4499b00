"""Real architectures as an ordinary user script: a call with a backward pass, then an inference call."""

import argparse
import os
import traceback

import torch
import transformers as hf
from torch import nn
from torch._inductor import lowering
from torch._inductor.virtualized import ops

MARK = 0.53125  # the first weight of the one layer that the faulty backend gets wrong
PRODUCTS = ("linear", "addmm", "conv2d")


def tokens(*shape):
    return torch.randint(3, 1000, shape)


def text():
    return {"input_ids": tokens(2, 12), "attention_mask": (torch.arange(12) < torch.tensor([[12], [9]])).long()}


def load(weights, kind, checkpoint, full, tiny):
    """Load or build a model.

    `full` has what the checkpoint's config sets, and `tiny` what makes it two narrow layers.
    """
    if weights == "pretrained":
        return kind.from_pretrained(checkpoint)
    return kind(kind.config_class(**(full | tiny if weights == "tiny" else full)))


def gpt2(weights):
    tiny = {"vocab_size": 1000, "n_embd": 128, "n_layer": 2, "n_head": 4, "bos_token_id": 1, "eos_token_id": 2}
    model = load(weights, hf.GPT2LMHeadModel, "distilbert/distilgpt2", {"n_layer": 6}, tiny)
    return model, {"input_ids": tokens(2, 12), "use_cache": False}


def distilbert(weights):
    tiny = {"vocab_size": 1000, "dim": 128, "n_layers": 2, "n_heads": 4, "hidden_dim": 256}
    return load(weights, hf.DistilBertForMaskedLM, "distilbert/distilbert-base-uncased", {}, tiny), text()


def t5(weights):
    tiny = {"vocab_size": 1000, "d_model": 128, "d_kv": 32, "d_ff": 256, "num_layers": 2, "num_heads": 4}
    model = load(weights, hf.T5ForConditionalGeneration, "google-t5/t5-small", {}, tiny)
    return model, {**text(), "decoder_input_ids": tokens(2, 6), "use_cache": False}


def vit(weights):
    tiny = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 256}
    model = load(weights, hf.ViTForImageClassification, "google/vit-base-patch16-224", {"num_labels": 1000}, tiny)
    return model, {"pixel_values": torch.randn(1, 3, 224, 224)}


def whisper(weights):
    tiny = {"encoder_layers": 2, "decoder_layers": 2, "d_model": 96, "max_source_positions": 32}
    model = load(weights, hf.WhisperForConditionalGeneration, "openai/whisper-tiny", {}, tiny)
    sound = torch.randn(1, 80, 2 * model.config.max_source_positions)
    return model, {"input_features": sound, "decoder_input_ids": tokens(1, 6), "use_cache": False}


def resnet(weights):
    tiny = {"depths": [1, 1], "hidden_sizes": [32, 64], "embedding_size": 16}
    model = load(weights, hf.ResNetForImageClassification, "microsoft/resnet-50", {"num_labels": 1000}, tiny)
    return model, {"pixel_values": torch.randn(2, 3, *[64 if weights == "tiny" else 224] * 2)}


class Recurrent(nn.Module):
    """An LSTM model. The LSTM is called in a function of its own, since Dynamo skips any function that touches one."""

    def __init__(self, width):
        super().__init__()
        self.lstm = nn.LSTM(width, width, 2, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0]


class WordModel(nn.Module):
    def __init__(self, words, width):
        super().__init__()
        self.embedding, self.dropout, self.recurrent = nn.Embedding(words, width), nn.Dropout(0.2), Recurrent(width)
        self.projection, self.head = nn.Linear(width, width), nn.Linear(width, words)

    def forward(self, words):
        states = self.recurrent(self.dropout(self.embedding(words)))
        states = self.projection(self.dropout(states)).tanh()
        return self.head(states).log_softmax(-1)


def lstm(weights):
    return WordModel(*(1000, 64) if weights == "tiny" else (10000, 256)), {"words": tokens(4, 35)}


def llama(layers, width):
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_attention_heads": width // 64}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=layers, **sizes))
    return model, {"input_ids": tokens(1, 16), "use_cache": False}


MODELS = {make.__name__: make for make in (gpt2, distilbert, t5, vit, whisper, resnet, lstm)}
MODELS |= {"generate": gpt2, "training": gpt2}
# These have random weights, and are called for inference only.
LARGE = {"llama-1gb": lambda weights: llama(15, 1024), "llama-1b": lambda weights: llama(18, 2048)}


def mark_a_deep_layer(model):
    layers = [part for part in model.modules() if isinstance(part, (nn.Linear, nn.Conv2d, hf.Conv1D))]
    with torch.no_grad():
        layers[(len(layers) - 1) // 2].weight.view(-1)[0] = MARK


def reads_the_mark(function, args):
    matrices = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.dim() > 1 and arg.numel()]
    return getattr(function, "__name__", "") in PRODUCTS and any(arg.flatten()[0] == MARK for arg in matrices)


def faulty_backend(factor):
    def planted(gm, example_inputs):
        class Planted(torch.fx.Interpreter):
            def call_function(self, target, args, kwargs):
                result = super().call_function(target, args, kwargs)
                return result * factor if reads_the_mark(target, args) else result

        return Planted(gm).run

    return planted


class PrintsTheLine(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if reads_the_mark(func, args):
            frames = traceback.extract_stack()[:-1]
            frame = [frame for frame in frames if not frame.filename.startswith(torch.__path__[0] + os.sep)][-1]
            print(f"{frame.filename}:{frame.lineno}")
        return func(*args, **(kwargs or {}))


def faulty_pass(factor):
    """Scale the product in the middle of each graph, which is still there once a graph is cut down to it."""

    def scale_a_product(graph):
        aten = torch.ops.aten
        products = [
            n for n in graph.nodes if n.target in (aten.mm.default, aten.addmm.default, aten.convolution.default)
        ]
        for node in products[len(products) // 2 :][:1]:
            with graph.inserting_after(node):
                scaled = graph.call_function(aten.mul.Tensor, (node, factor))
            scaled.meta = dict(node.meta)
            node.replace_all_uses_with(scaled, lambda user, scaled=scaled: user is not scaled)

    return scale_a_product


def faulty_lowering(name, factor):
    """Scale an op inside the kernels that it is fused into."""
    return lowering.make_pointwise(lambda x: ops.mul(getattr(ops, name)(x), ops.constant(factor, torch.float32)))


def plant(place, model, factor):
    torch._inductor.config.fx_graph_cache = False  # its key covers neither fault
    if place == "pass":
        torch._inductor.config.post_grad_custom_post_pass = faulty_pass(factor)
    else:
        name = {"resnet": "relu", "lstm": "tanh"}.get(model, "rsqrt")
        lowering.lowerings[getattr(torch.ops.aten, name).default] = faulty_lowering(name, factor)


def loss_of(outputs):
    return getattr(outputs, "logits", outputs).float().square().mean()


def train(model, inputs, backend, device, dtype):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    @torch.compile(backend=backend)
    def step():
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            loss = loss_of(model(inputs["input_ids"], use_cache=False))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    model.train()
    step()
    step()
    return optimizer


def arguments(words):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=[*MODELS, *LARGE])
    parser.add_argument("device")
    parser.add_argument("precision", choices=["float32", "bfloat16", "float16", "tf32"])
    parser.add_argument("--weights", choices=["pretrained", "random", "tiny"], default="pretrained")
    parser.add_argument("--mode", help="of torch.compile")
    parser.add_argument("--fault", type=float, metavar="FACTOR", help="scale one layer or op")
    parser.add_argument("--place", choices=["backend", "pass", "kernel"], default="backend", help="of the fault")
    parser.add_argument("--inference", action="store_true", help="leave out the call with a backward pass")
    parser.add_argument("--where", action="store_true", help="only print the line that calls that layer's op")
    return parser.parse_args(words)


def main(words=None):
    """Run the script. Returns the optimizer, since its compiled step is emptied once it is collected."""
    chosen = arguments(words)
    torch.set_float32_matmul_precision("high" if chosen.precision == "tf32" else "highest")
    torch.backends.cudnn.allow_tf32 = chosen.precision == "tf32"
    dtype = getattr(torch, chosen.precision, torch.float32)
    stored = torch.float32 if chosen.name == "training" else dtype
    torch.set_default_dtype(stored if chosen.name in LARGE else torch.float32)
    with torch.device(chosen.device if chosen.name in LARGE else "cpu"):
        model, inputs = (MODELS | LARGE)[chosen.name](chosen.weights)
    torch.set_default_dtype(torch.float32)
    model.to(chosen.device, stored).eval()
    for name, value in inputs.items():
        if torch.is_tensor(value):
            inputs[name] = value.to(chosen.device, stored if value.is_floating_point() else None)
    backend = "inductor"
    if chosen.fault and chosen.place == "backend":
        mark_a_deep_layer(model)
        backend = faulty_backend(chosen.fault)
    elif chosen.fault:
        plant(chosen.place, chosen.name, chosen.fault)
    if chosen.where:
        with PrintsTheLine():
            model(**inputs)
    elif chosen.name == "generate":
        model.forward = torch.compile(model.forward, backend=backend, mode=chosen.mode)
        model.generate(inputs["input_ids"], max_new_tokens=3, do_sample=False, pad_token_id=2)
    elif chosen.name == "training":
        return train(model, inputs, backend, chosen.device, dtype)
    else:
        compiled = torch.compile(model, backend=backend, mode=chosen.mode)
        if chosen.name not in LARGE and not chosen.inference:
            model.train()
            loss_of(compiled(**inputs)).backward()
        model.eval()
        with torch.no_grad():
            compiled(**inputs | {"use_cache": True} if chosen.name == "gpt2" else inputs)


if __name__ == "__main__":
    main()
