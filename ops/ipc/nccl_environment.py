"""The defaults under which a rank outlives an error of NCCL. torch reads them as it makes a group."""

NCCL_DEFAULTS = {
    # After an error in any group, the default group's monitor would end the process 8 minutes later.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    # The watchdog sleeps for a multiple of this after an error, and holds a lock meanwhile.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",
    # Ends a thread that is still connecting to a peer that has died.
    "TORCH_NCCL_NONBLOCKING_TIMEOUT": "300",
}
# With "0", torch's watchdog only notes an error. Otherwise it aborts the group or ends the process.
ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
