"""Finds the cheapest quantization of DistilBERT that keeps its probabilities, and classifies a text on the emulator.

It writes sentiment.pte, a plan that gives the same model without the search, and a report.
"""

import argparse
import itertools
from pathlib import Path

import torch
import transformers
from executorch.runtime import Runtime

import etnpu

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
# Calibrate on inputs like the real ones. These are made up, to keep the example in one file.
SUBJECTS = ["The film", "Her second novel, which took ten years to write,", "Dinner at the old harbour inn", "It"]
VERDICTS = [
    "was wonderful.",
    "is a dull, shapeless mess and far too long.",
    "left me cold",
    "will stay with me for years, and I can't wait to go back!",
    "was not as bad as I had feared.",
    "has 3 good moments; the rest is filler.",
    "made everybody laugh.",
    "? Never again.",
]


class Classifier(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.model(ids, mask).logits


def closeness(got: list[torch.Tensor], wanted: list[torch.Tensor]) -> float:
    """One less the largest change of a probability."""
    return 1 - float((torch.cat(got).softmax(-1) - torch.cat(wanted).softmax(-1)).abs().max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", default="A small, warm story that never puts a foot wrong.")
    parser.add_argument("--folder", type=Path, default=Path("build"))
    arguments = parser.parse_args()
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(MODEL), Classifier().eval()

    def encode(text: str) -> tuple[torch.Tensor, torch.Tensor]:
        row = tokenizer(text, padding="max_length", truncation=True, max_length=32, return_tensors="pt")
        return row.input_ids, row.attention_mask

    samples = [encode(f"{subject} {verdict}") for verdict, subject in itertools.product(VERDICTS, SUBJECTS)]
    target = {"min_sqnr": 22, "metric": closeness, "min_metric": 0.95}
    result = etnpu.lower(model, samples[0], soc="SM8650", quantize="auto", calibration=samples, verify=False, **target)
    print(result)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    result.save(arguments.folder / "sentiment.pte")
    result.plan.save(arguments.folder / "sentiment.plan.json")
    result.report.save(arguments.folder / "sentiment.html")

    inputs = encode(arguments.text)
    with etnpu.installed():
        program = Runtime.get().load_program(arguments.folder / "sentiment.pte")
        (logits,) = program.load_method("forward").execute(inputs)
    for name, scores in (("Emulator", logits), ("PyTorch", model(*inputs))):
        print(f"{name}: {scores.softmax(-1)[0, 1]:.1%} positive")


if __name__ == "__main__":
    main()
