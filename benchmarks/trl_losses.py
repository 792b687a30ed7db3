"""`python -m benchmarks.trl_losses`: our three losses beside TRL's, for one batch and adapter. It needs `trl`."""

import tempfile
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

from benchmarks.loops import opened

ROWS, TOLERANCE = 4, 1e-4
PEERS = {
    "sft": (trl.SFTTrainer, trl.SFTConfig, peft.AutoPeftModelForCausalLM, {}),
    "dpo": (trl.DPOTrainer, trl.DPOConfig, peft.AutoPeftModelForCausalLM, {}),
    "reward": (trl.RewardTrainer, trl.RewardConfig, peft.AutoPeftModelForSequenceClassification, {"num_labels": 1}),
}


def theirs(recipe: str, folder: Path, rows: list[Any]) -> float:
    trainer_class, config, auto, options = PEERS[recipe]
    model = auto.from_pretrained(folder, dtype=torch.float32, **options)
    if recipe == "sft":
        examples = [{"prompt": row["messages"][:-1], "completion": row["messages"][-1:]} for row in rows]
    else:
        examples = [{key: row[key] for key in ("prompt", "chosen", "rejected")} for row in rows]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    data = datasets.Dataset.from_list(examples)
    trainer = trainer_class(
        model=model,
        args=config(output_dir=str(folder / "trl"), use_cpu=True, bf16=False, per_device_eval_batch_size=ROWS),
        train_dataset=data,
        eval_dataset=data,
        processing_class=tokenizer,
        **(
            {"ref_model": model.get_base_model().from_pretrained(model.name_or_path, dtype="float32")}
            if recipe == "dpo"
            else {}
        ),
    )
    return trainer.evaluate()["eval_loss"]


def main() -> None:
    for recipe in PEERS:
        with (
            opened(recipe, "train.steps=4", f"train.batch_size={ROWS}") as loop,
            tempfile.TemporaryDirectory() as folder,
        ):
            loop.step()
            loop.step()
            loop.recipe.save(Path(folder))
            rows = loop.rows["validation"].read(range(ROWS))
            ours, expected = (
                loop.recipe(rows)["loss"].item() / loop.recipe.count(rows),
                theirs(recipe, Path(folder), rows),
            )
        verdict = "equal" if abs(ours - expected) <= TOLERANCE else "DIFFERENT"
        print(f"{recipe}: {ours:.6f}, and TRL {trl.__version__} gives {expected:.6f}: {verdict}.")


if __name__ == "__main__":
    main()
