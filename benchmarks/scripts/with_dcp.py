"""Plain DDP with torch.distributed.checkpoint over fsspec."""

import copy
import time

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from plain import model, optimizer, train
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from torch.distributed.checkpoint.staging import BlockingAsyncStager, DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from workloads import before_transfer, options, stamp

# The quickest settings: no checksum and no signature of the body.
CLIENT = {
    "request_checksum_calculation": "when_required",
    "response_checksum_validation": "when_required",
    "s3": {"payload_signing_enabled": False},
}


def state():
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def writer(step):
    return FsspecWriter(f"{options.url}/{step}", sync_files=False, thread_count=4, config_kwargs=CLIENT)


def warm_stager():
    if options.overlaps:
        stager = DefaultStager(StagingOptions(False, False, True, False))  # Only use_async_staging.
        stager.stage(state()).result()
    else:
        stager = BlockingAsyncStager(cache_staged_state_dict=True)
        stager.state_dict_cache = copy.deepcopy(state())  # Its own would be pinned, which needs a GPU.
    return stager


def save_in_background():
    train(1)
    group, stager, upload = dist.new_group(), warm_stager(), None
    for step in range(2, options.steps + 1):
        train(step)
        if step % options.save_every == 0:
            if upload:
                upload.result()  # Not counted as a stall, since Outlast would put its save off instead.
            upload = start_save(step, group, stager)
    upload.result()


def start_save(step, group, stager):
    started = time.monotonic()
    answer = dcp.async_save(state(), storage_writer=writer(step), process_group=group, async_stager=stager)
    call_s = time.monotonic() - started

    def before_update():
        del optimizer.step
        started = time.monotonic()
        if options.overlaps:
            answer.staging_completion.result()
        stamp("stall", step, value=call_s + time.monotonic() - started)
        optimizer.step()

    optimizer.step = before_update  # Once only, and a step hook cannot remove itself.
    return answer.upload_completion if options.overlaps else answer


def save_and_wait():
    optimizer.register_step_post_hook(lambda *_: before_transfer())
    for step in range(1, options.loops + 1):
        train(step)
        dcp.save(state(), storage_writer=writer(step))
        stamp("stored", step)


def restore():
    before_transfer()
    stamp("built")
    # It reads a file's items out of order, so the default read-ahead would fetch each byte three times.
    reader = FsspecReader(f"{options.url}/{options.steps}", config_kwargs=CLIENT, default_cache_type="all")
    dcp.load(loaded := state(), storage_reader=reader)
    set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    stamp("stored", options.steps)


{"background": save_in_background, "save": save_and_wait, "restore": restore}[options.task]()
dist.barrier()
