"""Stock `GRPOTrainer` with `environment_factory`, on the fixed episodes."""

import itertools
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workload import Shape, observation, reward_of, statement, turn_ids

from deepagents_rl.config import Config
from deepagents_rl.model.hardware import find_hardware
from deepagents_rl.model.load import load_options


def run_stock(
    config: Config, shape: Shape, steps: int, micro_batch: int, checkpointing: bool, scratch: Path
) -> dict[str, Any]:
    """Each step's seconds, and the tokens that a step trained on."""
    hardware = find_hardware()
    tokenizer = AutoTokenizer.from_pretrained(config.model.id)
    model = AutoModelForCausalLM.from_pretrained(config.model.id, **load_options(config, hardware))
    seconds: list[float] = []
    tokens: dict[str, int] = {}

    class Files:
        def reset(self, **_: Any) -> None:
            return None

        def read_file(self, file_path: str) -> str:
            """Read a file.

            Args:
                file_path: The file.
            """
            return observation(shape, file_path)

    def reward(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
        return [reward_of(messages[0]["content"]) for messages in completions]

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.started = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            if hardware.device.type == "cuda":
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - self.started)

    class Counting(GRPOTrainer):
        def _generate_and_score_completions(self, inputs: Any) -> Any:
            batch = super()._generate_and_score_completions(inputs)
            tokens["generated"] = int((batch["completion_mask"] * batch["tool_mask"]).sum())
            tokens["all"] = int(batch["prompt_mask"].sum() + batch["completion_mask"].sum())
            return batch

    generate, turns = model.generate, itertools.cycle(range(shape.turns))

    def scripted(**arguments: Any) -> Any:
        turn, start = next(turns), arguments["input_ids"].shape[1]
        script = torch.tensor([turn_ids(tokenizer, shape, row, turn) for row in range(shape.generations)])

        def force(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            return scores.scatter(1, script[:, ids.shape[1] - start, None].to(scores.device), 1e4)

        return generate(**arguments, logits_processor=[force])

    model.generate = scripted
    arguments = GRPOConfig(
        str(scratch),
        max_steps=steps,
        num_generations=shape.generations,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=shape.generations // micro_batch,
        activation_checkpointing=checkpointing,
        max_completion_length=config.env.max_episode_tokens - shape.prompt,
        pad_to_multiple_of=None,
        temperature=config.train.temperature,
        learning_rate=config.train.learning_rate,
        loss_type="dapo",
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
            [{"prompt": [{"role": "user", "content": statement(shape, n)}]} for n in range(100)]
        ),
        environment_factory=Files,
        reward_funcs=reward,
        peft_config=LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[Clock()],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return {"seconds": seconds, "tokens": tokens}
