"""Stock `GRPOTrainer` with `environment_factory`, on the fixed episodes."""

import functools
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workload import Turn, Workload, tool_names

from deepagents_rl.config import Config
from deepagents_rl.model.hardware import find_hardware
from deepagents_rl.model.load import load_options


def run_stock(
    config: Config,
    workload: Workload,
    steps: int,
    setup: tuple[int, bool],
    scratch: Path,
    on_step: Callable[[float, dict[str, int]], None],
) -> dict[str, Any]:
    """Each step's seconds, and the tokens that a step trained on. `setup` is the micro-batch and checkpointing."""
    hardware, (micro_batch, checkpointing) = find_hardware(), setup
    tokenizer = AutoTokenizer.from_pretrained(config.model.id)
    model = AutoModelForCausalLM.from_pretrained(config.model.id, **load_options(config, hardware))
    seconds: list[float] = []
    tokens: dict[str, int] = {}
    scripts: list[list[Turn]] = []
    """The turns to come, for each episode of the batch that has some."""
    rows = itertools.cycle(range(workload.generations))

    class Replaying:
        def reset(self, task: int, **_: Any) -> None:
            scripts.append(workload.script(tokenizer, task, next(rows)))
            self._results = iter([result for turn in scripts[-1] for result in turn.results])

    for name in tool_names(workload.tools()):
        schema = functools.wraps(getattr(workload.tools(), name))
        setattr(Replaying, name, schema(lambda self, **_: next(self._results)))

    def reward(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
        return [workload.reward(messages[0].get("content", ""), next(rows)) for messages in completions]

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.started = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            if hardware.device.type == "cuda":
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - self.started)
            on_step(seconds[-1], tokens)

    class Counting(GRPOTrainer):
        def _generate_and_score_completions(self, inputs: Any) -> Any:
            batch = super()._generate_and_score_completions(inputs)
            tokens["generated"] = int((batch["completion_mask"] * batch["tool_mask"]).sum())
            tokens["all"] = int(batch["prompt_mask"].sum() + batch["completion_mask"].sum())
            return batch

    generate = model.generate

    def scripted(**arguments: Any) -> Any:
        start = arguments["input_ids"].shape[1]
        script = pad_sequence([torch.tensor(turns[0].ids) for turns in scripts], batch_first=True)
        scripts[:] = [turns[1:] for turns in scripts if turns[1:]]

        def force(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            return scores.scatter(1, script[:, ids.shape[1] - start, None].to(scores.device), 1e4)

        return generate(**arguments, logits_processor=[force])

    model.generate = scripted
    arguments = GRPOConfig(
        str(scratch),
        max_steps=steps,
        num_generations=workload.generations,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=workload.groups * workload.generations // micro_batch,
        activation_checkpointing=checkpointing,
        max_completion_length=config.env.max_episode_tokens,
        pad_to_multiple_of=None,
        shuffle_dataset=False,
        temperature=config.train.temperature,
        learning_rate=config.train.learning_rate,
        loss_type="dapo",
        scale_rewards=config.train.scale_rewards,
        beta=0.0,
        fp16=config.model.dtype == "float16",
        bf16=config.model.dtype == "bfloat16",
        use_cpu=hardware.device.type == "cpu",
        report_to="none",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    rank = config.model.lora_rank
    trainer = Counting(
        model=model,
        args=arguments,
        processing_class=tokenizer,
        train_dataset=Dataset.from_list(
            [{"prompt": [{"role": "user", "content": text}], "task": n} for n, text in enumerate(workload.statements())]
        ),
        environment_factory=Replaying,
        reward_funcs=reward,
        peft_config=LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[Clock()],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return {"seconds": seconds, "tokens": tokens}
