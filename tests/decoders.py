"""Small decoders with random weights, and records for them."""

import functools
import json
import random
import tempfile
from pathlib import Path

from experiments.bench.untrained import untrained_decoder
from fedsim import Training
from fedsim.attack.local_run import LocalRun
from fedsim.data.records import Entity, Record
from fedsim.defense.agreed import AgreedModel
from tests.helpers import RECORDS, entries

KINDS = ["gpt2", "llama"]
TEMPLATE = "{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}<|end|>\n{% endfor %}"
_WORDS = " ".join(each.text for each in RECORDS).split()
_LLAMA = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}
_LLAMA |= {"num_key_value_heads": 2, "max_position_embeddings": 256}
_SIZES = {
    "gpt2": {"n_embd": 64, "n_layer": 3, "n_head": 2, "n_positions": 256},
    "llama": {**_LLAMA, "tie_word_embeddings": True},
    "mistral": {**_LLAMA, "sliding_window": 4},
    "qwen2": _LLAMA,
    "qwen3": {**_LLAMA, "head_dim": 8},
}
_FOLDER = tempfile.TemporaryDirectory(prefix="decoders-")


@functools.cache
def decoder(kind):
    """Its folder. GPT-2 and Llama share their word table with the output layer, and the others do not."""
    text = " ".join([*_WORDS, "user assistant system pin", *map(str, range(100))])
    return untrained_decoder(Path(_FOLDER.name, kind), kind, text, initializer_range=0.08, **_SIZES[kind])


def plan_of(kind, task="causal_lm", **settings):
    labels = () if task == "causal_lm" else ("legal", "medical")
    return AgreedModel(name=decoder(kind), task=task, language="en", labels=labels, **settings)


def capture(path, plan, records=RECORDS[:3], defenses=(), others=RECORDS[3:], warm_up=False, **training):
    run = LocalRun(path, plan, entries(defenses))
    if warm_up:
        run.warm_up([made_up(2)], 1e-2)
    run.capture("a", records, Training(**{"batch_size": len(records), "dropout": 0, **training}), others)
    return run.folder


def made_up(count, seed=0):
    """Of unequal length. Each ends with a marked number."""
    rng, records = random.Random(seed), []
    for _ in range(count):
        start = " ".join([*rng.choices(_WORDS, k=rng.randint(3, 7)), "pin "])
        text = f"{start}{rng.randrange(10, 100)} {rng.randrange(10, 100)}"
        records.append(
            Record(text, rng.choice(("legal", "medical")), (Entity(len(start), len(text), "pin"),))
        )
    return records


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
