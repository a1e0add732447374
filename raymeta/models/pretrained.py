"""Load a Hugging Face encoder and its tokenizer by name or from a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES

from raymeta.errors import RaymetaError, first_line
from raymeta.models.encoder import Encoder


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide progress bars, and the report on pre-training layers that an encoder does not use."""
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def load_pretrained(name: str) -> tuple[Encoder, Any]:
    encoder = load_encoder(name)
    with _loading(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise RaymetaError(f"The encoder {name!r} has no vocabulary. Save its tokenizer beside it.")
    return encoder, tokenizer


def load_encoder(name: str) -> Encoder:
    with _loading(name), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # for a pooler that the files lack
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        loader = (
            transformers.AutoModelForTextEncoding  # takes only the encoder of T5 and its kin
            if config.model_type in MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES
            else transformers.AutoModel
        )
        transformer = loader.from_pretrained(
            name, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
        )
    return Encoder(transformer)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        with quiet_transformers():
            yield
    except Exception as error:  # the Hub client, the config and the weights each raise their own
        raise RaymetaError(
            f"Cannot load the encoder {name!r}: {first_line(error)} Give a folder, or a Hugging "
            "Face name such as sentence-transformers/all-MiniLM-L6-v2, whose first use needs the "
            "network."
        ) from error
