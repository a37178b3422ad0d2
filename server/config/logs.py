"""The log's format and level."""

import logging


def set_up_logging(level: str) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    for name in ("server", "chat_templates", "decoding"):
        logging.getLogger(name).setLevel(level.upper())
