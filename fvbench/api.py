"""Function vectors in a notebook, from the same stages as the benchmark's."""

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from numbers import Integral
from pathlib import Path
from typing import Any, overload

import torch

from fvbench.checkpoints import resolve
from fvbench.engine.engine import Engine
from fvbench.errors import FvbenchError, unknown
from fvbench.filters.hf import HfFilter
from fvbench.function_vector import FunctionVector
from fvbench.method.placements import Steerer, third
from fvbench.method.presentations import Presentation
from fvbench.prompts import Tokenizer
from fvbench.store import Store
from fvbench.study.cases import Cases, Slot
from fvbench.study.design import Design
from fvbench.study.provenance import empty_results, extraction, head_record
from fvbench.study.stages import Source, Stages
from fvbench.study.subject import Subject
from fvbench.suite import load_suite
from fvbench.tasks.task import LENGTHS

_SEVERAL_TOKENS_A_STEP = (
    "assistant_model",
    "assistant_early_exit",
    "prompt_lookup_num_tokens",
    "prefill_chunk_size",
)


def load(model: Any, tokenizer: Any = None, **options: Any) -> "Model":
    """A hub name or folder (`options` are `Engine.load`'s), or a loaded model and its tokenizer."""
    if isinstance(model, str | Path):
        checkpoint = resolve(str(model))
        trust = options.get("trust_remote_code", False)
        own = tokenizer or Tokenizer.load(checkpoint, trust).hf
        return Model(Engine.load(checkpoint, **options), own, checkpoint.fingerprint())
    if tokenizer is None:
        raise FvbenchError("a loaded model needs its tokenizer: fvbench.load(model, tokenizer)")
    name = model.config.name_or_path or type(model).__name__
    return Model(Engine(model, name=name, **options), tokenizer, "loaded by the caller")


def require_stepwise(options: Mapping[str, Any]) -> None:
    """Steering takes each forward pass of `generate` to end at the one token that it steers."""
    for name in _SEVERAL_TOKENS_A_STEP:
        if options.get(name) is not None:
            raise FvbenchError(f"{name} cannot be used with steering: it would steer other tokens")


class Model:
    """A model and its tokenizer. No method leaves the model changed, even by an exception."""

    def __init__(self, engine: Engine, tokenizer: Any, weights: str) -> None:
        self.engine, self.hf, self.tokenizer = engine, engine.model, tokenizer
        self._rules, self._weights = Tokenizer(tokenizer, engine.anatomy.context), weights

    def extract(
        self,
        task: str | Path,
        presentation: str | Presentation = "demo",
        *,
        length: str = "short",
        heads_over: Sequence[str | Path] = (),
        **suite_keys: Any,
    ) -> FunctionVector:
        """The vector of a task's name or file. Heads are chosen over it and `heads_over`."""
        if length not in LENGTHS:
            raise unknown("length", length, LENGTHS)
        design = self._design([str(each) for each in (task, *heads_over)], presentation, suite_keys)
        ((name, shown),) = design.presentations.items()
        # A class from a notebook has no source file to fingerprint, and this store needs none.
        design.presentation_keys = {name: name}
        source = Source(design.library.load(str(task)).name, name, length * shown.instructed)
        # The caller can change these weights at any time, so nothing outlives the call.
        with tempfile.TemporaryDirectory() as folder, self.engine.frozen():
            stages = Stages(self._subject(), design, Store(Path(folder)))
            cases: Cases = Cases(stages, lambda _model: cases)
            slot = Slot(design.variants[name], stages.subject.name, source.length)
            steerer = Steerer(self.engine, cases.recipe(source.task, slot), design.suite.sizes)
            found = extraction(stages, source, steerer.vectors(design.suite.sizes.heads)[0])
            return FunctionVector.of_run(empty_results(design), head_record(cases, [name]), found)

    def steering(
        self, vector: FunctionVector, layer: int | None = None
    ) -> AbstractContextManager[None]:
        """Inside, the model adds the vector at the last prompt token and at each new token."""
        return self.engine.steering(self.edit(vector, layer))

    def edit(self, vector: FunctionVector, layer: int | None = None) -> dict[int, Any]:
        """The vector as an edit for the engine; by default at the paper's layer, round(L/3)."""
        if not isinstance(layer, Integral | None):
            raise FvbenchError(f"the layer must be a whole number, not {layer!r}")
        vector.require_fit(self.engine.layers, self.engine.hidden)
        return {third(self.engine.layers) if layer is None else int(layer): vector.values}

    @overload
    def generate(
        self,
        prompts: str,
        vector: FunctionVector | None = ...,
        layer: int | None = ...,
        **options: Any,
    ) -> str: ...
    @overload
    def generate(
        self,
        prompts: list[str],
        vector: FunctionVector | None = ...,
        layer: int | None = ...,
        **options: Any,
    ) -> list[str]: ...
    def generate(
        self,
        prompts: str | list[str],
        vector: FunctionVector | None = None,
        layer: int | None = None,
        **options: Any,
    ) -> str | list[str]:
        """The new text of each prompt. `options` go to the model's own `generate`."""
        if isinstance(prompts, str):
            if options.get("num_return_sequences", 1) != 1:
                raise FvbenchError("for several sequences, pass the prompt in a list")
            return self.generate([prompts], vector, layer, **options)[0]
        if not prompts:
            return []
        if vector is not None:
            require_stepwise(options)
        options = self._greedy_defaults(options) | options
        encoded = self._rules.encode(prompts, markup=True)
        self._require_room(encoded, options.get("max_new_tokens") or 0)
        inputs = self._left_padded(encoded, options["pad_token_id"])
        steering = nullcontext() if vector is None else self.steering(vector, layer)
        with self.engine.anatomy.borrowed(), steering:
            output = self.hf.generate(**inputs, **options)
        new = getattr(output, "sequences", output)[:, inputs["input_ids"].shape[1] :]
        return list(self.tokenizer.batch_decode(new, skip_special_tokens=True))

    def top_tokens(self, vector: FunctionVector, count: int = 10) -> list[tuple[str, float]]:
        """The vector read through the final norm and output head: tokens and probabilities."""
        vector.require_fit(self.engine.layers, self.engine.hidden)
        probabilities = self.engine.decode(vector.values)
        best = probabilities.topk(min(count, len(probabilities)))
        tokens = [self._rules.decode([token]) for token in best.indices.tolist()]
        return list(zip(tokens, best.values.tolist(), strict=True))

    def _greedy_defaults(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """As the benchmark generates, whatever the checkpoint's generation config prefers."""
        pads = self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0
        return {
            "do_sample": False,
            "num_beams": 1,
            "repetition_penalty": 1.0,  # it would count a batch's padding as text, too
            "use_cache": True,
            "pad_token_id": next(token for token in pads if token is not None),
            "tokenizer": self.tokenizer,  # for `stop_strings`
            **({} if "max_length" in options else {"max_new_tokens": 16}),
        }

    def _require_room(self, prompts: list[list[int]], new: int) -> None:
        longest, context = max(map(len, prompts)), self.engine.anatomy.context
        if not all(prompts):
            raise FvbenchError(
                "a prompt is empty, and the tokenizer has no BOS token to start from"
            )
        if context and longest + new > context:
            raise FvbenchError(
                f"a prompt of {longest} tokens and {new} new ones exceed the model's {context}"
            )

    def _left_padded(self, prompts: list[list[int]], pad: int) -> dict[str, torch.Tensor]:
        longest, device = max(map(len, prompts)), self.engine.anatomy.device
        rows = [[pad] * (longest - len(ids)) + ids for ids in prompts]
        mask = [[0] * (longest - len(ids)) + [1] * len(ids) for ids in prompts]
        return {
            "input_ids": torch.tensor(rows, device=device),
            "attention_mask": torch.tensor(mask, device=device),
        }

    def _design(self, tasks: list[str], shown: str | Presentation, keys: dict[str, Any]) -> Design:
        fixed = {
            "models": [[self.engine.anatomy.name]],
            "tasks": tasks,
            "presentations": [shown] if isinstance(shown, str) else [],
            "dtype": str(self.engine.anatomy.dtype).removeprefix("torch."),
            "executor": self.engine.executor,
            "filter": "hf",
            "variants": [],
        }
        for key in sorted(keys.keys() & {*fixed, "device_map", "memory_mb", "trust_remote_code"}):
            raise FvbenchError(f"extract does not take the suite key {key!r}; see docs/api.md")
        return Design(load_suite(None, keys, fixed), [] if isinstance(shown, str) else [shown])

    def _subject(self) -> Subject:
        def engine() -> Engine:
            return self.engine

        name = self.engine.anatomy.name
        backend, forget = HfFilter(engine), self.engine.forget
        return Subject(name, self._weights, engine, lambda: self._rules, backend, "hf", forget)
