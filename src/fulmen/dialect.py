"""The few places where Lightning 1.9 and 2.x run the same program differently."""

import dataclasses
import os

ENVIRONMENT_VARIABLE = "FULMEN_DIALECT"
CHOICES = "'2', '2.0' to '2.6', or '1.0' to '1.9'"
LAST_RELEASES = (
    *("1.0.8", "1.1.8", "1.2.10", "1.3.8", "1.4.9", "1.5.10", "1.6.5", "1.7.7", "1.8.6", "1.9.5"),
    *("2.0.9", "2.1.4", "2.2.5", "2.3.3", "2.4.0", "2.5.6", "2.6.6"),
)


@dataclasses.dataclass(frozen=True)
class Dialect:
    """One switch per disagreement. The defaults are Lightning 2.x; code tests a field, never the version."""

    name: str = "2"
    lightning_version: str = "2.6.6"

    # The releases before 1.9 are 1.9 in all but these.
    older_release: str = ""  # the `__version__` that programs see
    global_step_counts: str = "optimizer steps"  # or "batches" that end in a step
    checkpoint_name: str = "{epoch}-{step}"
    checkpoint_step_offset: int = 0  # of the step in a checkpoint's name
    default_monitor: str | None = None  # what ModelCheckpoint ranks by, if it is logged and nothing else is named
    logged_keys: tuple[str, ...] = ()  # the entries of a step's output that hold values to log

    # Signatures
    old_constructors: bool = False  # the Trainer's and ModelCheckpoint's arguments have 1.9's order and defaults
    old_hooks: bool = False  # a hook that could be of either version is 1.9's, and 1.9's hooks bring no notice
    loads_on_instances: bool = False  # `load_from_checkpoint` may be called on a module, not only on its class
    cli_has_tune: bool = False

    # Hardware
    default_to_cpu: bool = False
    spawn_by_default: bool = False
    find_unused_parameters: bool = False
    tpu_index_from_one: bool = False
    short_precision_names: bool = False
    autocast_cache: bool = False
    shard_users_sampler: bool = False
    syncs_weights_for_evaluation: bool = True  # under DDP, validate, test and predict begin with rank 0's weights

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
    clears_stop_request: bool = True  # `fit` sets `should_stop` to False

    # What user code is handed
    nested_step_outputs: bool = False
    wraps_dataloaders: bool = False
    yields_bare_batches: bool = False
    logs_dicts: bool = False
    running_loss: bool = False
    lenient_seed: bool = False
    sanity_check_is_evaluating: bool = True

    # Callbacks and the Tuner
    learning_rates_are_metrics: bool = True  # LearningRateMonitor also fills callback_metrics
    evaluation_logs_by_batch: bool = True  # in evaluation, monitors count batches rather than optimizer steps
    swa_renews_in_one_step: bool = True  # the batch norm epoch counts as one optimizer step
    rewinds_pruned_weights: bool = True  # 1.9 rewinds a copy that the next forward pass overwrites
    trials_validate_first: bool = False
    applies_found_rate: bool = True  # by default, and to the live optimizer too
    loss_slope_per_rate: bool = True  # rather than per step, in the range test's suggestion
    batch_size_margin: bool = True  # rather than stopping at the data set's size

    # Checkpoints
    always_rewrites_last: bool = False  # after every epoch or validation, even if no save is due
    reuses_newest_name: bool = True  # without a monitor; 1.9 counts a version up instead
    restores_callbacks_for_evaluation: bool = True
    cli_config_in_checkpoints: bool = True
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
# The releases of 2.x differ only in the version that programs see, and in the private names that they have.
DIALECTS |= {it[:3]: Dialect(lightning_version=it) for it in LAST_RELEASES if it >= "2"}
for _release in (it for it in LAST_RELEASES if it < "1.9"):
    _name = _release[:3]
    DIALECTS[_name] = dataclasses.replace(
        DIALECTS["1.9"],
        name=_name,
        older_release=_release,
        global_step_counts="batches" if _name < "1.6" else "optimizer steps",
        checkpoint_name="{epoch}" if _name == "1.0" else "{epoch}-{step}",
        checkpoint_step_offset=-1 if _name < "1.6" else 0,
        default_monitor="val_loss" if _name < "1.3" else None,
        logged_keys=("log", "progress_bar") if _name < "1.3" else (),
    )


def current_dialect() -> Dialect:
    """The dialect that `fulmen run`, `fulmen.alias` or the environment chose; 2.x if none did."""
    name = os.environ.get(ENVIRONMENT_VARIABLE) or "2"
    if name not in DIALECTS:
        raise ValueError(f"{ENVIRONMENT_VARIABLE}={name!r} is not a dialect. Set it to {CHOICES}.")
    return DIALECTS[name]
