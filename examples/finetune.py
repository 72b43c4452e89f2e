"""Fine-tune a pretrained language model through KerasHub, with LoRA or in full. It needs hvdtrain[hub].

hvdtrain run -np 2 examples/finetune.py generate poems.txt --lora 8
hvdtrain run -np 2 examples/finetune.py classify praise.txt complaints.txt
"""

import argparse
import math
from pathlib import Path

import keras
import keras_hub
import numpy as np
import webencodings

import hvdtrain

PRESETS = {"generate": "hf://distilbert/distilgpt2", "classify": "hf://distilbert/distilbert-base-uncased"}

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("task", choices=PRESETS)
parser.add_argument("files", nargs="+", type=Path, help="one example on each line; to classify, a file for each class")
parser.add_argument("--preset", help="a KerasHub preset or its folder; by default DistilGPT-2 or DistilBERT")
parser.add_argument("--lora", type=int, metavar="RANK", help="train adapters of this rank, in place of all weights")
parser.add_argument("--examples", type=int, help="how many to train on; by default all that are not held out")
parser.add_argument("--held-out", type=int, default=256, help="how many examples to score the model on")
parser.add_argument("--length", type=int, default=128, help="in tokens; longer examples are cut")
parser.add_argument("--batch-size", type=int, default=16, help="over all ranks")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--learning-rate", type=float, help="by default 1e-3 with LoRA, and 5e-5 without")
parser.add_argument("--run-dir", default="runs/finetune")
settings = parser.parse_args()
classifies = settings.task == "classify"


def lines_of(path: Path) -> list[str]:
    try:
        text = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")[0]
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {path} as UTF-8 text: {error}")
    return [line.strip() for line in text.splitlines() if line.strip()] or parser.error(f"{path} is empty")


# A line that is repeated counts once, so that none is both trained on and held out.
classes = {line: label for label, path in enumerate(settings.files) for line in lines_of(path)}
if classifies and len(settings.files) < 2:
    parser.error("classify needs at least two files, one for each class")
if not 0 < settings.held_out < len(classes):
    parser.error(f"the files have {len(classes)} examples; choose --held-out from 1 to {len(classes) - 1}")
texts, labels = np.array(list(classes), dtype=object), np.array(list(classes.values()))
order = np.random.RandomState(0).permutation(len(texts))
held_out, train = (
    (texts[rows], labels[rows] if classifies else None)
    for rows in (order[: settings.held_out], order[settings.held_out :][: settings.examples])
)

world = hvdtrain.init(seed=0)
preset = settings.preset or PRESETS[settings.task]
if classifies:
    model = keras_hub.models.TextClassifier.from_preset(preset, num_classes=len(settings.files))
    metric = keras.metrics.SparseCategoricalAccuracy(name="score")
else:
    model = keras_hub.models.CausalLM.from_preset(preset)
    # The preprocessor gives padding a weight of 0, so this is the mean over all real tokens.
    metric = keras.metrics.SparseCategoricalCrossentropy(name="score", from_logits=True)
model.preprocessor.sequence_length = settings.length
if settings.lora:
    model.backbone.enable_lora(settings.lora)
optimizer = keras.optimizers.Adam(settings.learning_rate or (1e-3 if settings.lora else 5e-5))
# Adam's state is twice the size of what it trains. That is worth sharding, unless only adapters are trained.
optimizer = hvdtrain.DistributedOptimizer(optimizer, shard=not settings.lora)
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(optimizer=optimizer, loss=loss, metrics=None, weighted_metrics=[metric])


def report(when: str) -> None:
    score = hvdtrain.evaluate(model, *held_out, batch_size=settings.batch_size, verbose=0, return_dict=True)["score"]
    if world.is_chief:
        print(f"accuracy {when}: {score:.4f}" if classifies else f"perplexity {when}: {math.exp(score):.4f}")


report("before")
hvdtrain.fit(model, *train, batch_size=settings.batch_size, epochs=settings.epochs, run_dir=settings.run_dir)
report("after")
