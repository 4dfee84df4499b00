"""Real architectures as an ordinary user script: an inference call, then a call with a backward pass.

They have two layers and random weights, so nothing is downloaded. All but resnet and lstm need transformers.
"""

import argparse

import torch
from torch import nn

VOCABULARY = 1000


def tokens(*shape):
    return torch.randint(3, VOCABULARY, shape)


def padding_mask():
    return (torch.arange(12) < torch.tensor([[12], [9]])).long()


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=VOCABULARY, n_embd=128, n_layer=2, n_head=4, bos_token_id=1, eos_token_id=2)
    return GPT2LMHeadModel(config), {"input_ids": tokens(2, 12), "use_cache": True}


def distilbert():
    from transformers import DistilBertConfig, DistilBertForMaskedLM

    config = DistilBertConfig(vocab_size=VOCABULARY, dim=128, n_layers=2, n_heads=4, hidden_dim=256)
    return DistilBertForMaskedLM(config), {"input_ids": tokens(2, 12), "attention_mask": padding_mask()}


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(vocab_size=VOCABULARY, d_model=128, d_kv=32, d_ff=256, num_layers=2, num_heads=4)
    inputs = {"input_ids": tokens(2, 12), "attention_mask": padding_mask(), "decoder_input_ids": tokens(2, 6)}
    return T5ForConditionalGeneration(config), {**inputs, "use_cache": False}


def vit():
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 256}
    return ViTForImageClassification(ViTConfig(image_size=64, **sizes)), {"pixel_values": torch.randn(2, 3, 64, 64)}


def whisper():
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 256}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    special = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
    config = WhisperConfig(vocab_size=VOCABULARY, d_model=128, max_source_positions=32, **halves, **special)
    inputs = {"input_features": torch.randn(2, 80, 64), "decoder_input_ids": tokens(2, 6), "use_cache": False}
    return WhisperForConditionalGeneration(config), inputs


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(2))
        self.first_norm, self.second_norm = nn.BatchNorm2d(width), nn.BatchNorm2d(width)

    def forward(self, x):
        return torch.relu(x + self.second_norm(self.second(self.first_norm(self.first(x)).relu())))


def resnet():
    stem = [nn.Conv2d(3, 32, 7, 2, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)]
    return nn.Sequential(*stem, Block(32), Block(32), *head), {"input": torch.randn(4, 3, 32, 32)}


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, 64), nn.Linear(64, 10)
        self.lstm = nn.LSTM(64, 64, 2, batch_first=True)

    def forward(self, words):
        return self.head(torch.tanh(self.lstm(self.embedding(words))[0]))


def lstm():
    return Tagger(), {"words": tokens(2, 12)}


MODELS = {make.__name__: make for make in (gpt2, distilbert, t5, vit, whisper, resnet, lstm)}


def one_percent_off(op):
    def planted(gm, example_inputs):
        class Planted(torch.fx.Interpreter):
            def run_node(self, node):
                result = super().run_node(node)
                is_the_op = node.op.startswith("call") and getattr(node.target, "__name__", node.target) == op
                return result * 1.01 if is_the_op else result

        return Planted(gm).run

    return planted


def loss_of(outputs):
    return getattr(outputs, "logits", outputs).float().square().mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=[*MODELS, "generate", "training"])
    parser.add_argument("device")
    parser.add_argument("precision", choices=["float32", "bfloat16", "float16", "tf32"])
    parser.add_argument("--fault", metavar="OP", help="compile with a backend that gets this op wrong by 1%%")
    chosen = parser.parse_args()
    torch.set_float32_matmul_precision("high" if chosen.precision == "tf32" else "highest")
    dtype = getattr(torch, chosen.precision, torch.float32)
    stored = torch.float32 if chosen.name == "training" else dtype
    model, inputs = MODELS.get(chosen.name, gpt2)()
    model.to(chosen.device, stored)
    for name, value in inputs.items():
        if torch.is_tensor(value):
            inputs[name] = value.to(chosen.device, stored if value.is_floating_point() else None)
    backend = one_percent_off(chosen.fault) if chosen.fault else "inductor"
    if chosen.name == "generate":
        model.forward = torch.compile(model.eval().forward, backend=backend)
        model.generate(inputs["input_ids"], max_new_tokens=3, do_sample=False, pad_token_id=2)
    elif chosen.name == "training":
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

        @torch.compile(backend=backend)
        def step():
            with torch.autocast(chosen.device, dtype, enabled=dtype != torch.float32):
                loss = loss_of(model(inputs["input_ids"], use_cache=False))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        step()
        step()
    else:
        compiled = torch.compile(model, backend=backend)
        with torch.no_grad():
            model.eval()
            compiled(**inputs)
        model.train()
        loss_of(compiled(**inputs)).backward()


if __name__ == "__main__":
    main()
