"""From a checkpoint to a stock Hugging Face model."""

from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.utils import logging

from fvbench.checkpoints import Checkpoint
from fvbench.errors import FvbenchError, one_line, require_extra, unknown

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def load_model(checkpoint: Checkpoint, dtype: str, device_map: Any, trust_remote_code: bool) -> Any:
    if dtype not in _DTYPES:
        raise unknown("dtype", dtype, _DTYPES)
    if device_map is None:
        device_map = "cuda" if torch.cuda.is_available() else "cpu"
    if checkpoint.base:
        require_extra("peft", "peft")
    try:
        if checkpoint.base:
            base = load_model(checkpoint.base, dtype, device_map, trust_remote_code)
            return _with_adapter(base, checkpoint)
        return _from_pretrained(checkpoint, _DTYPES[dtype], device_map, trust_remote_code)
    except FvbenchError:
        raise
    except Exception as error:  # every file format and backend raises errors of its own
        if "trust_remote_code" in str(error):
            raise FvbenchError(
                f"{checkpoint.name} needs its own code to load; if you trust it, set the suite key "
                "trust_remote_code = true (or pass --trust-remote-code to `fvbench check`)"
            ) from error
        raise FvbenchError(f"cannot load {checkpoint.name}: {one_line(error)}") from error


def _from_pretrained(checkpoint: Checkpoint, dtype: torch.dtype, devices: Any, trust: bool) -> Any:
    folder = checkpoint.download()
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    wrapped = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    factory: Any = AutoModelForImageTextToText if wrapped else AutoModelForCausalLM
    options = {"dtype": dtype, "device_map": devices, "trust_remote_code": trust}
    with ExitStack() as stack:
        if logging.is_progress_bar_enabled():  # it would break up the study's own bar
            logging.disable_progress_bar()
            stack.callback(logging.enable_progress_bar)
        model, report = factory.from_pretrained(folder, output_loading_info=True, **options)
    _refuse_missing(checkpoint, report["missing_keys"])
    return model.eval()


def _with_adapter(base: Any, checkpoint: Checkpoint) -> Any:
    from peft import PeftModel, get_peft_model_state_dict, load_peft_weights

    folder = str(checkpoint.download())
    model = PeftModel.from_pretrained(base, folder)
    needed = get_peft_model_state_dict(model, save_embedding_layers=False)
    _refuse_missing(checkpoint, needed.keys() - load_peft_weights(folder, device="cpu").keys())
    return model.eval()


def _refuse_missing(checkpoint: Checkpoint, names: Collection[str]) -> None:
    """The libraries would go on with fresh values in their place."""
    if names:
        raise FvbenchError(f"{checkpoint.name} lacks {len(names)} weights, such as {min(names)}")
