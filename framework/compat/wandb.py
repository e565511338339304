"""Private names of wandb."""


def has_stored_login(host: str) -> bool:
    """Whether `wandb login` has stored a key for this server. The public `wandb.login` would prompt, or go online."""
    from wandb.sdk.lib import wbauth

    return bool(wbauth.read_netrc_auth(host=host))
