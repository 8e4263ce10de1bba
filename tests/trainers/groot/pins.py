"""Our side of the GR00T launcher, with transformers' real Trainer and Qwen3-VL processor.

GR00T's processor and collator, and the model, are stand-ins.
"""

import functools
import itertools
import json
import random
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

import ingest
from ingest.trainers.batches import seed_generators
from ingest.trainers.groot import adapter as groot
from ingest.trainers.groot.batches import SplitCollator, process_sample
from ingest.trainers.options import STATE_FILE, Options
from tests.trainers.groot.stand_ins import groot_config


def qwen_processor():
    """Qwen3-VL's, but with a token for each byte and a plain template, which need no download."""
    letters = {letter: at for at, letter in enumerate(sorted(ByteLevel.alphabet()))}
    special = {"additional_special_tokens": ["<|image_pad|>", "<|video_pad|>"]}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "vocab.json").write_text(json.dumps(letters))
        Path(folder, "merges.txt").write_text("#version: 0.2\n")
        files = f"{folder}/vocab.json", f"{folder}/merges.txt"
        tokenizer = transformers.Qwen2TokenizerFast(*files, padding_side="left", **special)
    return transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessorFast(patch_size=16),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(),
        "{% for part in messages[0].content %}{{ part.text or '<|image_pad|>' }}{% endfor %}",
    )


class Collator:
    def __init__(self):
        self.processor = qwen_processor()

    def __call__(self, samples):
        texts = [sample["text"] for sample in samples]
        images = [image for sample in samples for image in sample["images"]]
        inputs = self.processor(text=texts, images=images, return_tensors="pt", padding=True)
        return {"inputs": {**inputs, "state": torch.stack([s["state"] for s in samples])}}


class Processor:
    def __init__(self):
        self.collator = Collator()

    def set_statistics(self, statistics, override):
        self.statistics = statistics

    def __call__(self, messages):
        step = messages[0]["content"]
        frames = [frame for window in step.images.values() for frame in window]
        return {
            "images": [torch.tensor(frame).permute(2, 0, 1) for frame in frames],
            "text": "<|image_pad|>" * len(frames) + step.text + "!" * random.randrange(9),
            "state": torch.tensor(step.states["place"]),
        }


class Model(torch.nn.Linear):
    def forward(self, inputs):
        self.seen += [(*row[0].tolist(),) for row in inputs["state"]]
        return {"loss": super().forward(inputs["state"]).mean()}


def job_of(roots, options):
    job = groot.Job(groot_config(*roots), options)
    job.build(processor := Processor())
    return job, processor


def compared(roots):
    """Batches from a real worker are those of the collator. Returns the grids that were seen."""
    job, processor = job_of(roots, Options(overrides=("loader.decode_workers=1",)))
    process = functools.partial(process_sample, processor, SimpleNamespace, job.data.step_fields)
    config = ingest.parse_config(job.data.config, ["loader.strict_batch_order=true"])
    plain = ingest.parse_config(config, ["loader.decode_workers=0"])
    batches, grids = job.make_loader(config), set()
    with batches.loader, ingest.loader(plain, format="numpy") as samples:
        for found, batch in itertools.islice(zip(batches, samples, strict=True), 8):
            processed = []
            for row in range(4):
                seed_generators(0, int(batch["position"][row]))
                processed.append(process({key: values[row] for key, values in batch.items()}))
            torch.testing.assert_close(found, processor.collator(processed), rtol=0, atol=0)
            grids |= set(map(tuple, found["inputs"]["image_grid_thw"].tolist()))
    processor.collator.processor.tokenizer.padding_side = "right"
    try:
        SplitCollator(processor.collator, processed)
    except ingest.SetupError as error:
        return sorted(grids), str(error)


def trained(roots, options, checkpoint=None):
    job, processor = job_of(roots, options)
    model = Model(2, 1)
    model.seen = []
    steps = {"max_steps": 4, "save_steps": 2, "gradient_accumulation_steps": 2}
    arguments = transformers.TrainingArguments(
        "run", **steps, ignore_data_skip=True, report_to="none", use_cpu=True
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=torch.utils.data.ChainDataset([])
    )
    trainer.get_train_dataloader = lambda: job.get_dataloader(trainer)
    trainer.train(checkpoint)
    return model.seen, processor.statistics


if __name__ == "__main__":
    types = SimpleNamespace(EmbodimentTag=str, VLAStepData=SimpleNamespace)
    sys.modules["gr00t.data.types"] = types
    roots, checkpoint = sys.argv[1:], Path("run/checkpoint-2")
    grids, refusal = compared(roots)
    whole, statistics = trained(roots, Options(overrides=("loader.decode_workers=0",)))
    resumed, kept = trained(roots, Options().resumed(checkpoint / STATE_FILE), checkpoint)
    found = {"grids": grids, "refusal": refusal, "whole": whole, "resumed": resumed}
    print(json.dumps(found | {"keeps_statistics": kept == statistics, "numpy": np.__version__}))
