"""Finds the teacher for distillation, and checks before any weight is loaded that it can score the student."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from lora_ops.architectures.lora import LoraSpec
from lora_ops.architectures.presets import find_preset
from lora_ops.architectures.spec import ModelSpec
from lora_ops.choices import Quantization
from lora_ops.loading.adapter_files import Adapter
from lora_ops.loading.adapter_lookup import holds_adapter, id_of_adapter
from lora_ops.loading.pretrained import Pretrained, find_pretrained
from mlkit_core.confinement import permitted
from mlkit_core.errors import BadInput, MlkitError
from mlkit_core.progress import warn_caller
from mlkit_core.spelling import flag
from mlkit_core.store.registry import find_registered
from mlkit_core.store.run_file import recorded_run

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Student(NamedTuple):
    """Holds what decides whether a student can be its own teacher."""

    model: str
    lora: LoraSpec
    quantize: Quantization
    adapter: Adapter | None = None

    @property
    def leaves_base_unchanged(self) -> bool:
        """Return whether the student is its base model once its adapter is all zeros."""
        adapter = self.adapter
        if adapter and (adapter.changes_base_weights or adapter.config.get("layer_replication")):
            return False
        return not (self.lora.dora or self.lora.trains_more)


class TeacherForm(NamedTuple):
    """Says how a teacher with weights of its own is held."""

    lora: LoraSpec
    quantize: Quantization


def separate_teacher(
    teacher: Pretrained, spec: ModelSpec, wanted_quantize: Quantization | None, student: Student
) -> TeacherForm | None:
    """Return how the teacher is held, or None if it can use the student's weights."""
    is_students_base = teacher.name == student.model and not teacher.adapter
    usual_quantize = student.quantize if is_students_base else teacher.recorded.get("quantize", "none")
    quantize: Quantization = "nf4" if spec.stored_in_4_bits else wanted_quantize or usual_quantize
    if is_students_base and student.leaves_base_unchanged and quantize == student.quantize:
        return None
    lora = teacher.adapter.lora(spec) if teacher.adapter else LoraSpec(targets=[])
    return TeacherForm(replace(lora, dropout=0.0), quantize)


def locate_teacher(name: str) -> str:
    """Return a teacher's folder as an absolute path, a run's name as its id, and any other name as it is.

    A stopped run's id means other weights once that run goes on, so its checkpoint's folder is returned instead.
    """
    teacher = find_teacher(name)
    folder = permitted(name)
    if folder.is_dir():
        return teacher.adapter_folder or str(folder.resolve())
    run_id = _run_id_of(name)
    if run_id and not run_id.startswith(name):
        warn_caller(f"The teacher {name} is the adapter of {run_id}, which has that name.")
    adapter = teacher.adapter
    if adapter and not adapter.clearml_id and recorded_run(adapter.folder).checkpoint_step is not None:
        return str(adapter.folder)
    return run_id or name


def find_teacher(name: str, trust_remote_code: bool = False, revision: str | None = None) -> Pretrained:
    """Resolve a teacher, which is named as a model is, or by an adapter's folder or its run's id or name."""
    try:
        if holds_adapter(permitted(name)) or _run_id_of(name):
            return find_pretrained(None, name, trust_remote_code, revision)
        return find_pretrained(name, None, trust_remote_code, revision)
    except MlkitError as error:
        error.hint = error.hint.replace(flag("--model"), flag("--teacher"))
        raise


def _run_id_of(name: str) -> str | None:
    """Return the id of the run that a teacher's name refers to. A model's folder or name comes first."""
    if "/" in name or permitted(name).is_dir() or find_registered(name) or find_preset(name):
        return None
    return id_of_adapter(name)


def require_same_tokens(teacher: Pretrained, student: Pretrained) -> None:
    """Raise unless every id means the same token to both models. Their heads may have unused rows after those ids."""
    teacher.require_loadable()
    theirs = _tokens_by_id(teacher.tokenizer)
    ours = _tokens_by_id(student.tokenizer)
    padding_tokens = (teacher.tokenizer.pad_token, student.tokenizer.pad_token)
    for token_id in sorted(theirs.keys() | ours.keys()):
        their_token = theirs.get(token_id)
        our_token = ours.get(token_id)
        is_added_for_padding = None in (their_token, our_token) and (their_token or our_token) in padding_tokens
        if their_token != our_token and not is_added_for_padding:
            message = (
                f"The teacher cannot score the student's tokens, because their vocabularies differ. The id {token_id} "
                f"is {_described(their_token)} in {teacher.name}, and {_described(our_token)} in {student.name}."
            )
            hint = (
                "Choose a teacher from the student's own family. "
                "Or let this one write replies with optimize predict, and train on those with SFT."
            )
            raise BadInput("bad_teacher", message, hint)


def require_context(teacher: Pretrained, longest_sequence: int) -> None:
    """Raise if the teacher cannot read the longest prompt together with its reply."""
    limit = teacher.spec.max_positions
    if limit and limit < longest_sequence:
        message = (
            f"The teacher takes at most {limit:,} tokens, and a prompt with its reply has up to {longest_sequence:,}."
        )
        raise BadInput("bad_teacher", message, f"Lower {flag('--max-tokens')}, or use shorter prompts.")


def _tokens_by_id(tokenizer: "PreTrainedTokenizerBase") -> dict[int, str]:
    return {token_id: token for token, token_id in tokenizer.get_vocab().items()}


def _described(token: str | None) -> str:
    return "unused" if token is None else repr(token)
