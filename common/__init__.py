"""What the training scripts share: flags, launching, loading, checkpoints, schedules and logs."""
