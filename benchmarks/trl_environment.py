"""Takes one GRPO step in TRL on the environment of `examples/guessing_game.py`, with the class unchanged.

    python benchmarks/trl_environment.py

TRL cannot use SmolLM3's template for tools, so the model gets TRL's copy of Qwen3's, which has the same special tokens.
"""

import sys
import tempfile
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer
from trl.chat_template_utils import qwen3_chat_template

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from guessing_game import GuessingGame

MODEL = "HuggingFaceTB/SmolLM3-3B"


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    tokenizer.chat_template = qwen3_chat_template
    with tempfile.TemporaryDirectory() as folder:
        settings = GRPOConfig(
            folder,
            max_steps=1,
            num_generations=2,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            max_completion_length=96,
            max_tool_calling_iterations=2,
            bf16=False,
            gradient_checkpointing=False,
            chat_template_kwargs={"enable_thinking": False},
            logging_steps=1,
            save_strategy="no",
            use_cpu=not torch.cuda.is_available(),
            report_to=[],
        )
        GRPOTrainer(
            AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
            args=settings,
            train_dataset=Dataset.from_list([{"prompt": [{"role": "user", "content": ""}], "seed": 0}]),
            processing_class=tokenizer,
            peft_config=LoraConfig(r=16, target_modules="all-linear"),
            environment_factory=GuessingGame,
        ).train()


if __name__ == "__main__":
    main()
