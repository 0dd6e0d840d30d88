"""The few places where Lightning 1.9 and 2.x run the same program differently."""

import dataclasses
import os

ENVIRONMENT_VARIABLE = "FULMEN_DIALECT"


@dataclasses.dataclass(frozen=True)
class Dialect:
    """One switch per disagreement. The defaults are Lightning 2.x; code tests a field, never the version."""

    name: str = "2"
    lightning_version: str = "2.6.6"
    legacy_api: bool = False  # 1.9's constructor signatures, and its hooks without a notice

    # Hardware
    default_to_cpu: bool = False
    spawn_by_default: bool = False
    find_unused_parameters: bool = False
    tpu_index_from_one: bool = False
    short_precision_names: bool = False
    autocast_cache: bool = False
    shard_users_sampler: bool = False

    # Order of events
    monitors_run_last: bool = True  # checkpointing and early stopping follow the module's on_train_epoch_end
    prepare_data_first: bool = False
    weights_before_configure_model: bool = False
    forces_train_mode: bool = False
    always_zero_grad_for_validation: bool = False
    iterates_on_load: bool = True  # iter(train_loader) comes as the loader is built, before on_train_start
    repeats_epoch_start_on_resume: bool = False
    skipped_epoch_steps_schedulers: bool = True
    exits_on_keyboard_interrupt: bool = True

    # What user code is handed
    nested_step_outputs: bool = False
    wraps_dataloaders: bool = False
    yields_bare_batches: bool = False
    logs_dicts: bool = False
    running_loss: bool = False
    lenient_seed: bool = False

    # Callbacks and the Tuner
    learning_rates_are_metrics: bool = True  # LearningRateMonitor also fills callback_metrics
    swa_renews_in_one_step: bool = True  # the batch norm epoch counts as one optimizer step
    rewinds_pruned_weights: bool = True  # 1.9 rewinds a copy that the next forward pass overwrites
    trials_validate_first: bool = False
    applies_found_rate: bool = True  # by default, and to the live optimizer too
    loss_slope_per_rate: bool = True  # rather than per step, in the range test's suggestion
    batch_size_margin: bool = True  # rather than stopping at the data set's size

    # Checkpoints
    always_rewrites_last: bool = False
    reuses_newest_name: bool = True  # without a monitor; 1.9 counts a version up instead
    loads_onto_cpu: bool = False
    nested_loop_state: bool = False


DIALECTS = {
    "2": Dialect(),
    # Every switch marks a disagreement, so 1.9 has each one the other way.
    "1.9": Dialect(
        name="1.9",
        lightning_version="1.9.5",
        **{field.name: not field.default for field in dataclasses.fields(Dialect) if field.type is bool},  # type: ignore[arg-type]
    ),
}


def current_dialect() -> Dialect:
    """The dialect that `fulmen run`, `fulmen.alias` or the environment chose; 2.x if none did."""
    name = os.environ.get(ENVIRONMENT_VARIABLE) or "2"
    if name not in DIALECTS:
        raise ValueError(f"{ENVIRONMENT_VARIABLE}={name!r} is not a dialect. Set it to '2' or '1.9'.")
    return DIALECTS[name]
