"""A model's small files, from its folder or the hub, with no need of torch."""

from pathlib import Path

from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

from moecheck.errors import NoVerdict, UsageError, describe


def model_file(model: str, name: str, revision: str | None = None) -> Path | None:
    """None if the model has no such file. On the hub, the file's folder is named after the commit."""
    if Path(model).is_dir():
        return Path(model, name) if Path(model, name).is_file() else None
    if Path(model).is_absolute() or model.startswith("."):
        raise UsageError(f"There is no folder {model}. --model takes a hub id, or a folder with config.json.")
    try:
        return Path(hf_hub_download(model, name, revision=revision))
    except errors.GatedRepoError as error:
        raise UsageError(f"{model} is gated. Accept its terms on the hub, and run `hf auth login`.") from error
    except errors.RevisionNotFoundError as error:
        raise UsageError(f"{model} has no revision '{revision}'. Check --revision.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UsageError(
            f"{model} is no folder, and the hub has no such model that you may read. Check --model, or log in."
        ) from error
    except errors.LocalEntryNotFoundError as error:
        # The model is in the cache, and this file is not part of it. Mistral's have params.json for config.json.
        if name != "config.json" or isinstance(try_to_load_from_cache(model, "params.json", revision=revision), str):
            return None
        if constants.HF_HUB_OFFLINE:
            raise UsageError(f"{model} is no folder and is not in the cache, and HF_HUB_OFFLINE is set.") from error
        raise NoVerdict(f"{model} is not in the cache, and the hub cannot be reached. Check the network.") from error
    except errors.EntryNotFoundError:
        return None
    except (errors.HfHubHTTPError, OSError) as error:
        raise NoVerdict(f"Cannot fetch {name} of {model} ({describe(error).splitlines()[0]}).") from error
