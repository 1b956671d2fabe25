"""On-policy distillation: the student samples, and each token's advantage is log p(teacher) - log p(student)."""

from collections.abc import Sequence

from anabranch.core.grammar import tags_for
from anabranch.core.settings import Sampling
from anabranch.core.trace import Trace
from anabranch.distributed.devices import precision_name
from anabranch.errors import AnabranchError
from anabranch.model import architecture, checks, sources
from anabranch.model.loading import load_model, load_tokenizer
from anabranch.model.model import Model
from anabranch.tokenizer.tokenizer import Tokenizer
from anabranch.training.score import score


def distill(traces: Sequence[Trace], *, teacher: Model, micro_batch_tokens: int) -> list[list[float]]:
    advantages = []
    for trace, scores in zip(traces, score(teacher, traces, micro_batch_tokens=micro_batch_tokens), strict=True):
        teachers = iter(scores.tolist())
        advantages.append([0.0 if students is None else next(teachers) - students for students in trace.logprobs])
    return advantages


def load_teacher(name: str, student: Model) -> Model:
    """Each rank holds a whole teacher, so that it can score its own traces without the other ranks."""
    teacher = load_model(name, device=str(student.device), precision=precision_name(student.network.precision))
    teacher.add_tags(student.tokenizer.tags)  # It may meet them in an instruction, though it never has to write them.
    teacher.network.requires_grad_(False)
    teacher.bans = student.bans  # The teacher's own end tokens may be other ones.
    return teacher


def check_teacher(name: str, student: Tokenizer, sampling: Sampling, longest: int) -> None:
    """Refuse a teacher that cannot score the student's traces of up to `longest` tokens. It loads no weights."""
    teacher = load_tokenizer(name)
    vocabulary = teacher.with_tags(student.tags).hf.get_vocab()
    if teacher.hf.vocab_size != student.hf.vocab_size or not student.hf.get_vocab().items() <= vocabulary.items():
        raise AnabranchError(
            f"The teacher {name} has another vocabulary than the model that it is to teach. "
            "Distillation compares them token by token, so they need the same tokenizer."
        )
    if not teacher.grammar.has(tags_for(sampling)):
        raise AnabranchError(
            f"The teacher {name} lacks tags that this stage samples, so it cannot judge a block. "
            "Give it a cold start, or set the stage's sampling.fork = 'never'."
        )
    config = sources.read_config(name)
    checks.check_format(name, config)
    if architecture.is_recurrent(config) and sampling.join == "merge" and sampling.fork != "never":
        raise AnabranchError(f"The teacher {name} has recurrent layers, so it needs model.join = 'reencode'.")
    context = architecture.context_length(config)
    if longest > context:
        raise AnabranchError(
            f"A prompt and its response may have {longest} tokens, which passes the context of {context} of the "
            f"teacher {name}. Lower max_tokens."
        )
