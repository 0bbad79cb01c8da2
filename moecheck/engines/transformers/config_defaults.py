"""What a config.json leaves unsaid. vLLM and SGLang take that from transformers' configuration classes too."""

import copy
from collections.abc import Mapping
from typing import Any


def with_defaults(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """A text model's config as its class completes and spells it. None: no installed class takes it.

    The import takes seconds, so this is for when the file itself does not settle a question.
    """
    try:
        import transformers

        transformers.logging.set_verbosity_error()
        settings = copy.deepcopy(dict(config))
        model_type = settings.pop("model_type")
        config_class = transformers.CONFIG_MAPPING[model_type]
        if "text_config" in config_class.sub_configs:
            settings = {"text_config": settings}
        return config_class(**settings).get_text_config().to_dict()
    except Exception:  # each class validates in its own way
        return None
