"""Warning categories, so that users can filter ours."""

import warnings


class PossibleUserWarning(UserWarning):
    """Something that is often a mistake, but may be intended."""


class LightningDeprecationWarning(DeprecationWarning):
    """A name or argument that has a better successor."""


def disable_possible_user_warnings(module: str = "") -> None:
    """Silence every `PossibleUserWarning`, or those raised from modules that match a pattern."""
    warnings.filterwarnings("ignore", category=PossibleUserWarning, module=module)
