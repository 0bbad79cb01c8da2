"""One lm-eval run on its own `hf` or `local-completions` model class. Writes its replies and time as JSON."""

import argparse
import json
import time
from pathlib import Path

import lm_eval
from lm_eval.api.registry import get_model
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


def model_of(args: argparse.Namespace):
    if not args.url:
        return get_model("hf")(pretrained=args.model, dtype="float32", device="cpu", batch_size=args.batch_size)
    return get_model("local-completions")(
        model=args.model,
        base_url=f"{args.url}/v1/completions",
        num_concurrent=args.concurrency,
        batch_size=args.batch_size,
        max_length=4096,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--url", help="of a server that has it")
    parser.add_argument("--concurrency", type=int, default=1)
    parser.add_argument("--task", choices=["gsm8k", "rouge"], default="gsm8k")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--shots", choices=["fixed", "sampled"], default="fixed")
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--limit", type=int, required=True)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    model, seconds = model_of(args), []
    generate = model.generate_until

    def timed(requests: list) -> list[str]:
        started = time.perf_counter()
        replies = generate(requests)
        seconds.append(time.perf_counter() - started)
        return replies

    model.generate_until = timed
    results = lm_eval.simple_evaluate(
        model=model,
        tasks=[task_config(args)],
        task_manager=lm_eval.tasks.TaskManager(include_defaults=False),
        limit=args.limit,
        bootstrap_iters=0,
    )
    (samples,) = results["samples"].values()
    replies = {sample["doc_id"]: sample["resps"][0][0] for sample in samples}
    args.out.write_text(json.dumps({"replies": replies, "generation_seconds": sum(seconds)}))


if __name__ == "__main__":
    main()
