"""Checks that the model's folder or hub repository exists, before the slow imports and downloads begin."""

from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError

from server.errors import StartError

_TIMEOUT_S = 5


def check_source(model: str) -> None:
    """If the hub is out of reach, a model that is already downloaded is served from the cache."""
    if cause := _folder_fault(Path(model)) if Path(model).exists() else _hub_fault(model):
        raise StartError(f"cannot serve {model}: {cause}")


def _folder_fault(path: Path) -> str | None:
    if not (path / "config.json").is_file():
        return "it is not a folder with a config.json; give a checkpoint in Hugging Face's format"
    return None


def _hub_fault(model: str) -> str | None:
    try:
        is_cached = isinstance(hub.try_to_load_from_cache(model, "config.json"), str)
        hub.get_hf_file_metadata(hub.hf_hub_url(model, "config.json"), timeout=_TIMEOUT_S)
    except HFValidationError:
        return "there is no such folder, and it is not a hub name like 'owner/model'"
    except GatedRepoError:
        fault = "it is gated; accept its terms on its hub page, and set HF_TOKEN"
    except Exception as error:  # the hub's versions use different HTTP libraries
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
        fault = "the hub cannot be reached and it is not in the cache; check the network, or give a folder"
        if status in (401, 403, 404):
            fault = f"no such folder, and the hub answers {status}; check the name, or set HF_TOKEN if it is private"
    else:
        return None
    hub.constants.HF_HUB_OFFLINE = True  # or each file would be asked for again, with retries
    return None if is_cached else fault
