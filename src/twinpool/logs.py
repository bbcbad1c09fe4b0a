"""Where and how every process logs."""

import logging
import os


def set_up_logging(process: str, level: int = logging.INFO) -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    logging.basicConfig(
        level=logging.WARNING, format=f"%(asctime)s {process}: %(message)s", datefmt="%H:%M:%S"
    )
    logging.getLogger("twinpool").setLevel(level)
