"""`lightning.pytorch` under our name, so that `L.pytorch.callbacks` works after `import fulmen as L`."""

from typing import TYPE_CHECKING

from fulmen.names.finder import take_over

if TYPE_CHECKING:  # in an editable install, this file hides a stub of the same name
    from fulmen.pytorch._names import *  # noqa: F403

take_over(__name__)
