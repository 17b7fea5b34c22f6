"""Keeps Hugging Face's client working where HF_HUB_ETAG_TIMEOUT is set to years, to mean "never"."""

_LONGEST_SECONDS = 24 * 86400  # the client polls a new socket with it, in milliseconds that must fit 31 bits


def cap_hub_timeout() -> None:
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_SECONDS)
