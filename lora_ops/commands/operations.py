"""Declares the `optimize` operations. Their commands, MCP tools and man pages are all generated from this list."""

from typing import Any

from lora_ops.commands import requests, results
from lora_ops.launch.results import TrainResult
from lora_ops.launch.settings import TrainRequest
from mlkit_core.operation import Operation, Safety, always

_EXAMPLE_MODEL = "--model HuggingFaceTB/SmolLM2-135M-Instruct"
_READS_MODELS = Safety(read_only=True, destructive=False, idempotent=True, open_world=True)
_WRITES_MODELS = Safety(read_only=False, destructive=True, idempotent=False, open_world=True)

OPERATIONS: tuple[Operation[Any, Any], ...] = (
    Operation(
        command="optimize plan",
        tool="optimize_lora_backpropagation",
        description="Check whether a LoRA run fits in memory. "
        "Estimates its peak memory and PEFT's from the model's config alone, and stores the settings for train. "
        "With {--data} it also gives the steps, and if you add {--measure}, the time.",
        guidance="Plan a LoRA run[ before {optimize train}]; give base_model_architecture or model. Returns whether "
        "it fits, the peak memory, the saving against PEFT, a plan id, and with data the steps.",
        request=requests.PlanRequest,
        result=results.PlanResult,
        safety=Safety(read_only=False, destructive=False, idempotent=True, open_world=True),
        handler="lora_ops.commands.plan:plan",
        may_be_long=True,
        needs_torch=lambda request: request.measure,
        is_heavy=lambda request: bool(request.data),
        examples=(
            "--model LLAMA_3_70B_INSTRUCT --gpu H100 --quantize nf4 --max-length 8192",
            "--model LLAMA_3_70B_INSTRUCT --gpu RTX4090",
            "--model QWEN_2_5_CODER_32B --gpu L40S --nproc 2 --shard",
            f"{_EXAMPLE_MODEL} --data chats.jsonl --epochs 3 --measure",
        ),
    ),
    Operation(
        command="optimize inspect",
        tool="inspect_training_data",
        description="Show what training would see in a data file. "
        "Gives its format, counts, lengths and samples with the supervised text marked, without loading weights.",
        guidance="Check a data file[ before {optimize train}], without loading weights; needs model or adapter. "
        "Returns its format, counts, skipped rows and the supervised text of samples.",
        request=requests.InspectRequest,
        result=results.InspectResult,
        safety=_READS_MODELS,
        handler="lora_ops.commands.inspect:inspect_data",
        may_be_long=True,
        is_heavy=always,
        tool_requires=("data",),
        examples=(
            f"{_EXAMPLE_MODEL} --data chats.jsonl",
            f"{_EXAMPLE_MODEL} --data faq.csv --prompt-column Issue --response-column Fix",
        ),
    ),
    Operation(
        command="optimize train",
        tool="start_lora_training",
        description="Fine-tune a language model with LoRA. "
        "It learns from replies, preference pairs, rewards or a teacher. "
        "Leaves an adapter that PEFT loads, and records the run in the local store.",
        guidance="Start a LoRA fine-tune. Give model and data; output, eval_fraction, epochs and a request_id for "
        "safe retries are usual, and the rest have defaults. Returns a task_id at once[, for {tasks wait}].",
        request=TrainRequest,
        result=TrainResult,
        safety=_WRITES_MODELS,
        handler="lora_ops.commands.train:train",
        needs_torch=lambda request: not (request.detach or request.clearml_queue),
        is_heavy=lambda request: bool(request.clearml_queue),
        main_arguments=("model", "data", "output", "eval_fraction", "epochs", "request_id"),
        tool_defaults={"detach": True},
        headings={
            "Model": "model adapter revision trust_remote_code",
            "Data": "data prompt_column response_column encoding skip_invalid max_length split_text max_rows",
            "Images": "image_size",
            "Chat template": "system thinking chat_template",
            "LoRA": "rank alpha targets dropout rslora dora train_tokens",
            "Objective": "objective beta",
            "Rewards": "reward reward_weights scale_rewards function_timeout",
            "Distillation": "teacher teacher_quantize teacher_stream_weights",
            "Sampling, for rewards and distillation": "group_size max_tokens temperature skip_cut_replies",
            "Optimization": "batch_size epochs max_steps lr schedule warmup weight_decay max_grad_norm seed",
            "Validation": "eval_data eval_fraction eval_every eval_metric patience",
            "Memory and precision": "memory memory_limit stream_weights dtype weight_dtype quantize",
            "Hardware and multi-GPU": "device backend nproc shard",
            "Output and checkpoints": "output overwrite checkpoint_every keep_checkpoints resume",
            "Tracking": "name project tag track report_to",
            "Launching": "config plan detach queue clearml_queue docker shared_folder request_id",
        },
        examples=(
            f"{_EXAMPLE_MODEL} --data chats.jsonl --output my-adapter",
            "--config run.toml --lr 1e-4 --eval-fraction 0.1 --detach",
            f"{_EXAMPLE_MODEL} --data sums.jsonl --reward last_number --output sums",
            "--adapter sft --data prompts.jsonl --reward rewards.py:is_polite --output polite",
            f"{_EXAMPLE_MODEL} --teacher HuggingFaceTB/SmolLM2-1.7B-Instruct --data prompts.jsonl",
            "--output my-adapter --resume",
            f"{_EXAMPLE_MODEL} --data chats.jsonl --clearml-queue gpu",
        ),
    ),
    Operation(
        command="optimize cancel",
        tool="cancel_lora_training",
        description="Stop a run, with a checkpoint to resume from. "
        "With {--save}, end it for good and save its adapter. A run that has completed is left as it is.",
        guidance="Stop a run[ from {optimize train}], with a checkpoint that its resume argument continues. "
        "With save, end it and keep its best adapter. Returns the status and the adapter.",
        request=requests.CancelRequest,
        result=results.CancelResult,
        safety=Safety(read_only=False, destructive=True, idempotent=True, open_world=False),
        handler="lora_ops.commands.cancel:cancel",
        positional=("task_id",),
        tool_defaults={"timeout": 50},
        examples=("local-3f9c2a71d0be", "my-adapter --save"),
    ),
    Operation(
        command="optimize eval",
        tool="evaluate_lora_adapter",
        description="Measure a model's loss, and score its replies. "
        "The loss covers the tokens that training would supervise. A {--check} that fails gives exit code 6.",
        guidance="Measure a model or a finished adapter on data, and with compare its base too[; {optimize predict} "
        "saves replies]. Can take minutes. Returns the loss, and the scores named in metrics.",
        request=requests.EvalRequest,
        result=results.EvalResult,
        safety=_READS_MODELS,
        handler="lora_ops.commands.evaluate:evaluate",
        may_be_long=True,
        needs_torch=always,
        tool_requires=("data",),
        examples=(
            "--adapter my-adapter --data validation.jsonl",
            '--adapter my-adapter --data validation.jsonl --metric bleu --compare --check "bleu>=50"',
            "--adapter a --compare-with b --data test.jsonl --metric scores.py:is_correct --output rows.jsonl",
            "--adapter my-adapter --data sums.jsonl --metric last_number --samples 8 --temperature 0.8",
        ),
    ),
    Operation(
        command="optimize predict",
        tool="generate_predictions",
        description="Answer every row of a file. Writes the replies as JSONL, in the input's order.",
        guidance="Answer every row of data with a model or adapter, into the JSONL file output[; {optimize eval} "
        "scores replies]. Can take minutes. Returns the file and its row count.",
        request=requests.PredictRequest,
        result=results.PredictResult,
        safety=_WRITES_MODELS,
        handler="lora_ops.commands.predict:predict",
        may_be_long=True,
        needs_torch=always,
        tool_requires=("data",),
        examples=(
            "--adapter my-adapter --data prompts.csv --output predictions.jsonl",
            "--model teacher --data prompts.csv --samples 4 --temperature 0.8 --format messages --output chats.jsonl",
        ),
    ),
    Operation(
        command="optimize merge",
        tool="merge_lora_adapter",
        description="Merge an adapter into its base model. The result is a standalone model that needs no PEFT.",
        guidance="Merge a finished adapter into its base model, for deploying without PEFT[; {session create} needs no "
        "merge]. Returns the new model's folder.",
        request=requests.MergeRequest,
        result=results.MergeResult,
        safety=_WRITES_MODELS,
        handler="lora_ops.commands.merge:merge",
        may_be_long=True,
        needs_torch=always,
        examples=("--adapter my-adapter --output my-model",),
    ),
    Operation(
        command="optimize export",
        tool="export_model",
        description="Write a GGUF, for llama.cpp or Ollama. Runs llama.cpp's converters, from the folder that "
        "LLAMA_CPP_DIR names.",
        guidance="Write a finished adapter as a GGUF, for llama.cpp or Ollama[; {optimize merge} suits vLLM and "
        "transformers]. Can take minutes. Returns the files.",
        request=requests.ExportRequest,
        result=results.ExportResult,
        safety=_WRITES_MODELS,
        handler="lora_ops.commands.export:export",
        may_be_long=True,
        needs_torch=always,
        examples=(
            "--adapter my-adapter --output my-gguf --gguf-type q8_0",
            "--adapter my-adapter --output my-adapter.gguf --format gguf-adapter",
        ),
    ),
    Operation(
        command="optimize cache",
        tool=None,
        description="List or clear the cache of converted weights. "
        "A streamed model is quantized once, into this cache, and later runs read it from there.",
        request=requests.CacheRequest,
        result=results.CacheResult,
        safety=Safety(read_only=False, destructive=True, idempotent=True, open_world=False),
        handler="lora_ops.commands.cache:cache",
        examples=("", "--clear"),
    ),
)
