"""Which parts of a config are secrets, so that no file, message or report of ours holds one."""

import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "***"
# Every other storage option counts as a secret, so that one we have never heard of is safe too.
_PUBLIC_STORAGE_OPTIONS = {
    *("anonymous", "endpoint", "endpoint_override", "region", "scheme", "block_size"),
    *("connect_timeout", "request_timeout", "retry_time_limit", "tls_ca_file_path"),
    *("allow_bucket_creation", "background_writes", "force_virtual_addressing"),
    *("role_arn", "session_name", "project_id", "target_service_account"),
    "default_bucket_location",
}
_SECRET_VARIABLE = re.compile(r"key|token(?!izer)|secret|passw|credential|auth", re.I)
# Narrower, since a model's `image_key` or `pad_token` is an ordinary argument.
_SECRET_ARGUMENT = re.compile(
    r"secret|passw|^token$|(api|access|auth|private|session|hf|hub|wandb)[_-]?(key|token)", re.I
)
_URL_CREDENTIALS = re.compile(
    r"(?<=://)[^\s/:@]+:(?!\d+/)[^\s@]+@"  # user:password@, where the password may hold a slash.
    r"|(?<=://)(?<!ssh://)(?<!hf://)[^\s/@]+@"  # token@. In ssh:// that is only a user's name.
    r"|(?<=[?&])[\w-]*(?:key|token|secret|signature|credential)[\w-]*=[^\s&'\"]+",
    re.I,
)
_FREE_FORM_SETTINGS = ("storage_options", "runtime_env", "model_args", "format_args")


def has_url_credentials(text: str) -> bool:
    return "://" in text and bool(_URL_CREDENTIALS.search(text))


def may_hold_secrets(text: str) -> bool:
    """Tells whether unparsed text, such as an override, may hold a key, a token or a password.

    Args:
        text: An override, or a config's text.

    Returns:
        True if it names a setting that holds secrets, or has a URL with credentials.
    """
    names_a_place_for_them = any(setting in text for setting in _FREE_FORM_SETTINGS)
    return (
        names_a_place_for_them or has_url_credentials(text) or bool(_SECRET_ARGUMENT.search(text))
    )


def redact_override(override: str) -> str:
    """Returns an override for a message, with its value hidden if that may be a secret."""
    if not may_hold_secrets(override):
        return override
    return re.sub(r"([^\w.\[\]-]).*", rf"\1{HIDDEN}", override, count=1, flags=re.S)


def split_secrets(tree: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A config's tree without its secrets, and those secrets by their dotted paths."""
    secrets: dict[str, Any] = {}

    def public_part(node: Any, path: tuple[str, ...]) -> Any:
        if isinstance(node, Mapping):
            kept = {}
            for key, value in node.items():
                if _is_secret(path, str(key), value):
                    secrets[".".join([*path, _name_alone(str(key))])] = (
                        key if value is None else value
                    )
                else:
                    kept[key] = public_part(value, (*path, str(key)))
            return kept
        if isinstance(node, list | tuple):
            return [public_part(entry, (*path, str(at))) for at, entry in enumerate(node)]
        if isinstance(node, str) and has_url_credentials(node):
            secrets[".".join(path)] = node
            return _URL_CREDENTIALS.sub("", node)
        return node

    return public_part(tree, ()), secrets


def scrubbed(message: object, settings: Mapping[str, Any] | None = None) -> str:
    """Another library's message, less the secrets of `settings` and credentials in any URL."""
    text = str(message)
    for secret in _texts_in(split_secrets(settings or {})[1]):
        if len(secret) > 3:  # Anything shorter is no secret, and would garble ordinary words.
            text = text.replace(secret, HIDDEN)
    return _URL_CREDENTIALS.sub(HIDDEN, text)


def _is_secret(path: tuple[str, ...], key: str, value: Any) -> bool:
    if path[-1:] == ("storage_options",):
        return key not in _PUBLIC_STORAGE_OPTIONS and not isinstance(value, bool)
    if path[-1:] == ("env_vars",):
        return bool(_SECRET_VARIABLE.search(key))
    is_free_form = any(step in (*_FREE_FORM_SETTINGS, "args") for step in path)
    return is_free_form and isinstance(value, str) and bool(_SECRET_ARGUMENT.search(key))


def _name_alone(key: str) -> str:
    """YAML reads {secret_key:abc}, which lacks a space, as one key with no value."""
    return re.split(r"[:=\s]", key)[0]


def _texts_in(node: Any) -> list[str]:
    if isinstance(node, Mapping):
        node = list(node.values())
    if isinstance(node, list | tuple):
        return [text for entry in node for text in _texts_in(entry)]
    return [str(node)]
