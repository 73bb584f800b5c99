"""Imports transformers, which is slow to import and is used only for configs, tokenizers and chat templates."""

import importlib
import logging
from types import ModuleType


def import_transformers() -> ModuleType:
    def is_useful(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in record.getMessage()

    logger = logging.getLogger("transformers")
    logger.addFilter(is_useful)
    try:
        return importlib.import_module("transformers")
    finally:
        logger.removeFilter(is_useful)
