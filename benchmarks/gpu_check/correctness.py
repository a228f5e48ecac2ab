"""Defines the stages that check whether the kernels and the engine compute the right values."""

import os
import subprocess
import sys
from importlib import metadata
from typing import TYPE_CHECKING, Any
from xml.etree import ElementTree

from benchmarks.gpu_check.stage import Stage, with_default_adapter

if TYPE_CHECKING:
    from peft import PeftModel

HUGE_TENSORS_TEST = "test_tensors_of_more_than_2_to_the_31_elements"


def machine(stage: Stage) -> None:
    """Report the versions of the libraries and the GPU. This stage is skipped if there is no GPU."""
    import torch

    stage.report(**{name: metadata.version(name) for name in ("torch", "triton", "transformers", "peft")})
    if not stage.rehearsal:
        if not torch.cuda.is_available():
            stage.skip("PyTorch sees no GPU. --rehearse runs every stage on a CPU.")
        gpu = torch.cuda.get_device_properties()
        stage.report(gpu=gpu.name, gpu_bytes=gpu.total_memory, capability=f"{gpu.major}.{gpu.minor}")


def kernel_tests(stage: Stage) -> None:
    """Run the tests of the Triton kernels and of their self-check."""
    keywords = "test_float32 and small" if stage.rehearsal else f"not {HUGE_TENSORS_TEST}"
    names = ("triton", "selection", "flash_linear_attention")
    _run_pytest(stage, keywords, *(f"tests/lora_ops/kernels/test_{name}.py" for name in names))


def engine_tests(stage: Stage) -> None:
    """Run the tests that compare the engine's gradients with PEFT's."""
    keywords = "triton_kernels and granite" if stage.rehearsal else "not odd_shapes"
    names = ("families", "gradients", "prefixes", "frozen", "patch")
    files = [f"tests/lora_ops/engine/test_{name}.py" for name in names]
    _run_pytest(stage, keywords, *files)


def streaming_tests(stage: Stage) -> None:
    """Run the tests of gradients with streamed weights, for a few families."""
    keywords = "between_its_passes" if stage.rehearsal else "llama or qwen3_moe or gemma4 or each_policy or converted"
    _run_pytest(stage, keywords, "tests/lora_ops/streaming/test_gradients.py")


def generator_tests(stage: Stage) -> None:
    """Run the tests that compare the generator's replies with transformers', and its CUDA graphs with plain steps."""
    keywords = "replayed_steps and llama" if stage.rehearsal else "greedy_replies or log_probabilities or test_replay"
    _run_pytest(stage, keywords, "tests/lora_ops/inference")


def decoding(stage: Stage) -> None:
    """Check sampled tokens' log-probabilities against float32 PEFT's, for two 16-bit layers at Llama-8B's widths.

    The generator fails the stage by any warning, such as that it could not use a CUDA graph.
    """
    import torch

    from benchmarks.models import llama_8b, with_adapter
    from benchmarks.timing import DEVICE
    from tests.lora_ops.inference.helpers import completions, generator_for, random_prompts

    model = with_adapter(llama_8b(2, stage.half_dtype, DEVICE, **stage.sizes))
    prompts = random_prompts([3, 5, 9] if stage.rehearsal else [3, 200, 1100], prefix=range(20))
    max_tokens = 4 if stage.rehearsal else 40
    sampled = completions(generator_for(model, "triton"), prompts, max_tokens=max_tokens, stop_ids=(), temperature=1)

    def peft_log_probs() -> torch.Tensor:
        parts = []
        for prompt, completion in zip(prompts, sampled, strict=True):
            ids = torch.tensor(prompt + completion.token_ids, device=DEVICE)
            log_probs = model(input_ids=ids[None]).logits[0, len(prompt) - 1 : -1].float().log_softmax(dim=1)
            parts.append(log_probs.gather(1, ids[len(prompt) :, None])[:, 0])
        return torch.cat(parts).cpu()

    found = {"mlkit": torch.tensor([each.log_probs for each in sampled]).flatten(), "peft": peft_log_probs()}
    model.float()
    expected = peft_log_probs()
    errors = {name: float((log_probs - expected).abs().mean()) for name, log_probs in found.items()}
    stage.report(dtype=stage.half_dtype_name, errors=errors)
    assert errors["mlkit"] <= 3 * errors["peft"], errors


def huge_tensors(stage: Stage) -> None:
    """Run the kernels on tensors of more than 2³¹ elements, which take 30 GiB of GPU memory."""
    keywords = "offsets_past_32_bits" if stage.rehearsal else HUGE_TENSORS_TEST
    _run_pytest(stage, keywords, "tests/lora_ops/kernels/test_triton.py", parallel=False)


def _run_pytest(stage: Stage, keywords: str, *files: str, parallel: bool = True) -> None:
    """Run the tests in these files that match `keywords`, and report how many passed, failed and were skipped."""
    workers = 0
    if parallel and not stage.rehearsal:
        workers = max(1, (os.cpu_count() or 1) // 4)
    results = stage.folder / "junit.xml"
    options = ["-v", "-p", "no:cacheprovider", f"--junitxml={results}", f"--numprocesses={workers}", "--dist=worksteal"]
    code = subprocess.run([sys.executable, "-m", "pytest", *options, "-k", keywords, *files], check=False).returncode

    cases = list(ElementTree.parse(results).iter("testcase"))
    failed = [case.get("name") for case in cases if case.find("failure") is not None or case.find("error") is not None]
    skipped = sum(case.find("skipped") is not None for case in cases)
    stage.report(passed=len(cases) - len(failed) - skipped, skipped=skipped, failed=failed)
    assert code == 0, f"pytest ended with code {code}; {len(failed)} tests failed"
    if skipped == len(cases):
        stage.skip("every test was skipped")


def gradients(stage: Stage) -> None:
    """Check the gradients of two layers at Llama-8B's widths, under every memory policy."""
    from benchmarks.models import llama_8b, with_adapter
    from benchmarks.timing import DEVICE

    model = with_adapter(llama_8b(2, stage.half_dtype, DEVICE, **stage.sizes))
    _compare_gradients(stage, model, ("keep", "recompute", "offload"))


def moe(stage: Stage) -> None:
    """Check the gradients of a layer of Qwen3's experts."""
    _compare_family(stage, "QWEN_3_30B_A3B", [0], tiny_family="qwen3_moe")


def hybrid(stage: Stage) -> None:
    """Check the gradients of a Qwen3.5 layer with linear attention, and of one with gated attention."""
    _compare_family(stage, "QWEN_3_5_27B", [0, 3], tiny_family="qwen3_5_text")


def gemma(stage: Stage) -> None:
    """Check Gemma 4's gradients with a sliding window, and with heads of 512, which FlashAttention cannot take."""
    _compare_family(stage, "GEMMA_4_26B_A4B", [0, 5], tiny_family="gemma4_text", enable_moe_block=False)


def softcap(stage: Stage) -> None:
    """Check the gradients of Gemma 2, whose attention has a softcap, with and without a sliding window."""
    _compare_family(stage, "GEMMA_2_9B", [0, 1], tiny_family="gemma2")


def _compare_family(stage: Stage, preset: str, layers: list[int], tiny_family: str, **changes: Any) -> None:
    """Check the gradients of these layers of a preset, or in a rehearsal those of a tiny model."""
    base = stage.layers_of(preset, layers, tiny_family, **changes)
    _compare_gradients(stage, with_default_adapter(base), ("recompute",))


def _compare_gradients(stage: Stage, plain: "PeftModel", policies: tuple[str, ...]) -> None:
    """Require mlkit's 16-bit gradient to be about as close to float32 PEFT's as 16-bit PEFT's is."""
    import torch

    from benchmarks.models import gradient, sharing_parameters
    from benchmarks.step import make_step
    from benchmarks.timing import DEVICE
    from lora_ops import optimize_model
    from lora_ops.kernels.trials import relative_error

    dtype = stage.half_dtype
    tokens = 24 if stage.rehearsal else 512
    ids = torch.randint(plain.config.vocab_size, (2, tokens), device=DEVICE)
    ids[1, : tokens // 2] = ids[0, : tokens // 2]  # The two sequences share a prefix.

    def gradient_of(model: torch.nn.Module, dtype: torch.dtype) -> torch.Tensor:
        make_step(model, ids, dtype, loss_scale=256)()  # Without the scale, float16 gradients would underflow.
        return gradient(model)

    half_gradients = {"peft": gradient_of(plain, dtype)}
    for memory in policies:
        optimized = optimize_model(sharing_parameters(plain), memory, backend="triton")
        half_gradients[memory] = gradient_of(optimized, dtype)
        assert optimized.mlkit_report.path == "fused", optimized.mlkit_report
        assert optimized.mlkit_report.backend == "triton", optimized.mlkit_report
    float32_gradient = gradient_of(plain.float(), torch.float32)
    errors = {name: relative_error(half_gradient, float32_gradient) for name, half_gradient in half_gradients.items()}
    stage.report(dtype=stage.half_dtype_name, errors=errors, backend_reason=optimized.mlkit_report.backend_reason)
    assert max(errors.values()) <= 2 * errors["peft"], errors
