"""Finds the secrets in a config, so that no file, message or report holds one."""

import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "***"
# Every other storage option counts as a secret, so that an unknown one is safe too.
_PUBLIC_STORAGE_OPTIONS = {
    *("anonymous", "endpoint", "endpoint_override", "region", "scheme", "block_size"),
    *("connect_timeout", "request_timeout", "retry_time_limit", "tls_ca_file_path"),
    *("allow_bucket_creation", "background_writes", "force_virtual_addressing"),
    *("role_arn", "session_name", "project_id", "target_service_account"),
    "default_bucket_location",
}
_SECRET_VARIABLE = re.compile(r"key|token(?!izer)|secret|passw|credential|auth", re.I)
# This is narrower, since a model's `image_key` or `pad_token` is an ordinary argument.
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
    is_free_form = any(setting in text for setting in _FREE_FORM_SETTINGS)
    return is_free_form or has_url_credentials(text) or bool(_SECRET_ARGUMENT.search(text))


def redact_override(override: str) -> str:
    """Returns an override for a message, with its value hidden if that may be a secret."""
    if not may_hold_secrets(override):
        return override
    return re.sub(r"([^\w.\[\]-]).*", rf"\1{HIDDEN}", override, count=1, flags=re.S)


def split_secrets(tree: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns a config's nested dicts without their secrets, and the secrets by dotted path."""
    secrets: dict[str, Any] = {}

    def public_part(node: Any, path: tuple[str, ...]) -> Any:
        if isinstance(node, Mapping):
            kept = {}
            for key, value in node.items():
                if _is_secret(path, str(key), value):
                    secrets[".".join([*path, _key_without_value(str(key))])] = (
                        key if value is None else value
                    )
                else:
                    kept[key] = public_part(value, (*path, str(key)))
            return kept
        if isinstance(node, list | tuple):
            return [public_part(entry, (*path, str(index))) for index, entry in enumerate(node)]
        if isinstance(node, str) and has_url_credentials(node):
            secrets[".".join(path)] = node
            return _URL_CREDENTIALS.sub("", node)
        return node

    return public_part(tree, ()), secrets


def scrubbed(message: object, settings: Mapping[str, Any] | None = None) -> str:
    """Returns a message with the secrets of `settings`, and credentials in any URL, hidden."""
    text = str(message)
    for secret in _strings_in(split_secrets(settings or {})[1]):
        if len(secret) > 3:  # Hiding anything shorter would garble ordinary words.
            text = text.replace(secret, HIDDEN)
    return _URL_CREDENTIALS.sub(HIDDEN, text)


def _is_secret(path: tuple[str, ...], key: str, value: Any) -> bool:
    if path[-1:] == ("storage_options",):
        return key not in _PUBLIC_STORAGE_OPTIONS and not isinstance(value, bool)
    if path[-1:] == ("env_vars",):
        return bool(_SECRET_VARIABLE.search(key))
    is_free_form = any(step in (*_FREE_FORM_SETTINGS, "args") for step in path)
    return is_free_form and isinstance(value, str) and bool(_SECRET_ARGUMENT.search(key))


def _key_without_value(key: str) -> str:
    """Cuts off a value, as YAML reads {secret_key:abc}, which lacks a space, as one key."""
    return re.split(r"[:=\s]", key)[0]


def _strings_in(node: Any) -> list[str]:
    if isinstance(node, Mapping):
        node = list(node.values())
    if isinstance(node, list | tuple):
        return [text for entry in node for text in _strings_in(entry)]
    return [str(node)]
