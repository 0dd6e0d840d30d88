"""`lightning.pytorch` under our name, so that `L.pytorch.callbacks` works after `import fulmen as L`."""

from fulmen.names.finder import take_over

take_over(__name__)
