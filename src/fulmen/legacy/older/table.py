"""The arguments and hooks that Lightning removed between 1.0 and 1.8. Removed import paths are in `paths.txt`."""

from typing import Any

# The Trainer's arguments, each with its type for argparse and its default.
FLAGS: dict[str, tuple[Any, Any]] = {
    "automatic_optimization": (bool | None, None),
    "checkpoint_callback": (bool, True),
    "distributed_backend": (str | None, None),
    "flush_logs_every_n_steps": (int | None, None),
    "log_gpu_memory": (str | None, None),
    "prepare_data_per_node": (bool | None, None),
    "process_position": (int, 0),
    "progress_bar_refresh_rate": (int | None, None),
    "reload_dataloaders_every_epoch": (bool, False),
    "stochastic_weight_avg": (bool, False),
    "terminate_on_nan": (bool, False),
    "truncated_bptt_steps": (int | None, None),
    "weights_save_path": (str | None, None),
    "weights_summary": (str | None, "top"),
}
MODULE_ATTRIBUTES = ("automatic_optimization", "prepare_data_per_node", "truncated_bptt_steps")  # among the flags

_EPOCHS = [f"on_{stage}_epoch" for stage in ("train", "validation", "test")]
# Today's hooks, each with the removed hooks that are called just before it, or just after it.
HOOKS_BEFORE = {
    "setup": ["on_before_accelerator_backend_setup"],
    "on_fit_start": ["on_configure_sharded_model", "on_post_move_to_device"],
    "on_train_batch_start": ["on_batch_start"],
    **{f"{epoch}_start": ["on_epoch_start"] for epoch in _EPOCHS},
}
HOOKS_AFTER = {
    "on_fit_start": ["on_pretrain_routine_start", "on_pretrain_routine_end"],
    "on_train_batch_end": ["on_batch_end"],
    "on_exception": ["on_keyboard_interrupt"],
    **{f"{epoch}_end": ["on_epoch_end"] for epoch in _EPOCHS},
}
CALLED_HOOKS = sorted({name for table in (HOOKS_BEFORE, HOOKS_AFTER) for names in table.values() for name in names})
REFUSED_LOGGER_METHODS = ("agg_and_log_metrics", "update_agg_funcs")
# The module's hooks that nothing here could call, and what takes their place.
REFUSED_HOOKS = {
    "on_hpc_save": "`on_save_checkpoint`",
    "on_hpc_load": "`on_load_checkpoint`",
    "add_to_queue": "a callback's `state_dict`, which comes back from spawned processes",
    "get_from_queue": "a callback's `load_state_dict`",
    "configure_ddp": "`DDPStrategy.configure_ddp`",
    "init_ddp_connection": "`DDPStrategy.setup_distributed`",
    "configure_sync_batchnorm": "a `LayerSync` plugin",
    **{f"on_{stage}_dataloader": f"`{stage}_dataloader`" for stage in ("train", "val", "test", "predict")},
}
