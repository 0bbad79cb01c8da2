"""One lm-eval run on its own `hf` model class, as the yardstick for `tasks.py`. Writes the replies as JSON."""

import argparse
import json
from pathlib import Path

import lm_eval
from lm_eval.tasks._yaml_loader import load_yaml


def task_config(args: argparse.Namespace) -> dict:
    if args.task == "rouge":
        config = load_yaml(Path(__file__).parents[1] / "moecheck/checks/tasks/definitions/rouge.yaml")
        files = {"test": str(args.data)}
    else:
        config = load_yaml(Path(lm_eval.__file__).parent / "tasks/gsm8k/gsm8k.yaml")
        config["fewshot_config"] = {"sampler": "first_n" if args.shots == "fixed" else "default"}
        files = {split: str(args.data / f"{split}.jsonl") for split in ("train", "test")}
    return config | {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": {"data_files": files}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--task", choices=["gsm8k", "rouge"], default="gsm8k")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--shots", choices=["fixed", "sampled"], default="fixed")
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--limit", type=int, required=True)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    results = lm_eval.simple_evaluate(
        model="hf",
        model_args={"pretrained": args.model, "dtype": "float32"},
        tasks=[task_config(args)],
        task_manager=lm_eval.tasks.TaskManager(include_defaults=False),
        batch_size=args.batch_size,
        device="cpu",
        limit=args.limit,
        bootstrap_iters=0,
    )
    (samples,) = results["samples"].values()
    args.out.write_text(json.dumps({sample["doc_id"]: sample["resps"][0][0] for sample in samples}))


if __name__ == "__main__":
    main()
