"""The peers' sides, and the processor's own peak."""

import subprocess
import sys
import tempfile
import timeit
from functools import partial
from itertools import islice
from pathlib import Path

from work import LR, prompts_of, reward_of, rounds_of

_QUANTIZE = """
import sys, llama_cpp as api
settings = api.llama_model_quantize_default_params()
settings.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{sys.argv[3]}")
sys.exit(api.llama_model_quantize(sys.argv[1].encode(), sys.argv[2].encode(), settings))
"""


def peak(work, data, turns):
    """The best rate of PyTorch or oneDNN on one product of the model's size, in FLOP a second."""
    import torch

    rows, inner, columns = 1024, 576, 1536
    states, weight = (torch.randn(size, inner, dtype=work.dtype) for size in (rows, columns))
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    routines = [partial(torch.mm, states, weight.T)]
    routines += [partial(torch.ops.mkldnn._linear_pointwise, states, w, None, "none", [], "") for w in (weight, packed)]

    def action():
        seconds = min(min(timeit.repeat(routine, number=10, repeat=5)) / 10 for routine in routines)
        turns.note("rate", 2 * rows * inner * columns / seconds)

    turns.repeat(action)


def trl(work, data, turns, *, micro_batch):
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    texts, prompts = prompts_of(work, data)
    lengths = work.lengths * work.problems

    class InTurn(TrainerCallback):
        def on_step_begin(self, *_, **__):
            turns.wait()

    class EndOnTime:
        """Only the last token of a sample may be, and must be, the end token."""

        start = None

        def __call__(self, ids, scores):
            self.start = min(self.start or ids.shape[1], ids.shape[1])
            last = torch.tensor(lengths) == ids.shape[1] - self.start + 1
            scores[:, trainer.processing_class.eos_token_id] = torch.where(last, 1e9, -torch.inf)
            return scores

    def reward(prompts, completion_ids, **_):
        assert [len(ids) for ids in completion_ids] == lengths
        turns.mark("sampling")
        return [reward_of(ids) for ids in completion_ids]

    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            use_cpu=True,
            bf16=False,
            model_init_kwargs={"dtype": work.dtype, "attn_implementation": "sdpa"},
            gradient_checkpointing=False,
            optim="adamw_torch_fused",
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=len(lengths) // micro_batch,
            num_generations=len(work.lengths),
            max_completion_length=max(lengths),
            beta=0.0,
            learning_rate=LR,
            max_steps=50,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        rows = Dataset.from_list([{"prompt": text} for text in texts])
        lora = LoraConfig(r=work.lora_rank, target_modules="all-linear") if work.lora_rank else None
        trainer = GRPOTrainer(work.model, reward, config, rows, callbacks=[InTurn()], peft_config=lora)
        assert trainer.processing_class(texts).input_ids == prompts
        trainer.model.generate = partial(trainer.model.generate, logits_processor=[EndOnTime()])
        trainer.train()


def _transformer(work):
    from transformers import AutoModelForCausalLM, GenerationConfig

    model = AutoModelForCausalLM.from_pretrained(work.model, dtype=work.dtype, attn_implementation="sdpa")
    (length,) = set(work.lengths)
    model.generation_config = GenerationConfig(do_sample=True, top_k=0, max_new_tokens=length, pad_token_id=0)
    return model


def generate(work, data, turns):
    import torch

    model, prompts = _transformer(work), [ids for ids in prompts_of(work, data)[1] for _ in work.lengths]
    widest = max(map(len, prompts))
    ids = torch.tensor([[0] * (widest - len(each)) + each for each in prompts])
    mask = (torch.arange(widest) >= torch.tensor([widest - len(each) for each in prompts])[:, None]).long()

    @torch.inference_mode()
    def action():
        assert model.generate(ids, attention_mask=mask)[:, widest:].numel() == work.tokens

    turns.repeat(action)


def continuous(work, data, turns, *, page_size):
    from transformers import ContinuousBatchingConfig

    model = _transformer(work)
    model.generation_config.eos_token_id = -1
    inputs = [ids for ids in prompts_of(work, data)[1] for _ in work.lengths]
    blocks = len(inputs) * ((max(map(len, inputs)) + max(work.lengths)) // page_size + 2)
    config = ContinuousBatchingConfig(page_size=page_size, num_blocks=blocks, max_batch_tokens=512)

    def action():
        outputs = model.generate_batch(inputs, model.generation_config, config)
        assert sum(len(output.generated_tokens) for output in outputs.values()) == work.tokens

    turns.repeat(action)


def _llama_model(work, quantize):
    import llama_cpp as api

    api.llama_backend_init()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        converter = Path(__file__).parents[1] / "to_gguf.py"
        subprocess.run([sys.executable, converter, work.model, path, "--precision", work.precision], check=True)
        if quantize:  # In a process of its own, so that the peak of memory is that of sampling.
            subprocess.run([sys.executable, "-c", _QUANTIZE, path, Path(folder, quantize), quantize], check=True)
            path = Path(folder, quantize)
        return api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())


def llama_cpp(work, data, turns, *, unified, flash, threads, quantize=None):
    """A prompt is computed once for its samples, which then decode in one batch. Beside bf16 weights, KV is in fp16."""
    import llama_cpp as api

    rounds, samples, model = rounds_of(work, data), len(work.lengths), _llama_model(work, quantize)
    (length,), count = set(work.lengths), work.problems * samples
    vocabulary, settings = api.llama_model_get_vocab(model), api.llama_context_default_params()
    settings.n_ctx = count * (max(len(ids) for each in islice(rounds_of(work, data), 10) for ids in each) + length)
    settings.n_seq_max, settings.kv_unified = count, unified
    settings.n_threads = settings.n_threads_batch = threads
    settings.type_k = settings.type_v = api.GGML_TYPE_F32 if work.precision == "fp32" else api.GGML_TYPE_F16
    settings.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash else api.LLAMA_FLASH_ATTN_TYPE_DISABLED
    context, batch = api.llama_init_from_model(model, settings), api.llama_batch_init(settings.n_batch, 0, 1)
    memory, sampler = api.llama_get_memory(context), api.llama_sampler_init_dist(0)

    def decode(rows, logits):
        batch.n_tokens = len(rows)
        for i, (token, position, sequence) in enumerate(rows):
            batch.token[i], batch.pos[i], batch.seq_id[i][0] = token, position, sequence
            batch.n_seq_id[i], batch.logits[i] = 1, logits
        assert api.llama_decode(context, batch) == 0

    def action():
        api.llama_memory_clear(memory, False)
        rows = []
        for ids in next(rounds):
            first = len(rows)
            decode([(token, position, first) for position, token in enumerate(ids[:-1])], logits=False)
            for sequence in range(first + 1, first + samples):
                api.llama_memory_seq_cp(memory, first, sequence, -1, -1)
            rows += [(ids[-1], len(ids) - 1, first + number) for number in range(samples)]
        tokens = 0
        for _ in range(length):
            decode(rows, logits=True)
            tokens += len(rows)
            drawn = [api.llama_sampler_sample(sampler, context, i) for i in range(len(rows))]
            rows = [
                (token, position + 1, sequence)
                for token, (_, position, sequence) in zip(drawn, rows, strict=True)
                if not (work.natural and api.llama_vocab_is_eog(vocabulary, token))
            ]
            if not rows:
                break
        if work.natural:
            turns.note("tokens", tokens)

    turns.repeat(action)
