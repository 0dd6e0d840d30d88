"""What differs between the versions of Python that we support."""

import inspect
import sys

import pytest
from small import Small, fitted, points
from torch.utils.data import DataLoader

import fulmen as L


@pytest.mark.skipif(sys.version_info < (3, 14), reason="before 3.14, Python itself evaluates annotations at once")
def test_annotations_may_name_what_only_type_checkers_import():
    class Annotated(Small):
        def __init__(self, width: Width = 3):  # noqa: F821
            super().__init__()
            self.save_hyperparameters()

        def training_step(self, batch: Batch, batch_idx: int) -> Loss:  # noqa: F821
            return self.loss(batch)

    class Data(L.LightningDataModule):
        def __init__(self, size: Size = 2):  # noqa: F821
            super().__init__()
            self.size = size

        def train_dataloader(self):
            return DataLoader(points(), self.size)

    fitted(Annotated(5), Data()).save_checkpoint("model.ckpt")
    assert Annotated.load_from_checkpoint("model.ckpt").hparams.width == 5
    assert Data.from_datasets(points()).size == 2


def test_a_class_keeps_its_source_under_the_alias(script):
    source = """
    import inspect, lightning
    print(inspect.getsource(lightning.pytorch.callbacks.EarlyStopping))
    """
    said = script(source, "-m", "fulmen", "run").communicate(timeout=120)[0]
    assert said.strip() == inspect.getsource(L.callbacks.EarlyStopping).strip()
