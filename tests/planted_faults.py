"""Mistakes that a CPU forgives and a card does not. On the stand-in, this prints what is said of each as JSON."""

import gc
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch
import torch.distributed as dist

from esmkernels.graph import Graphs
from esmkernels.transfer import to_host
from stand_in import card

torch.set_grad_enabled(False)


def ones():
    return torch.ones(4, device="cuda")


def doubled(graphs, x):
    return graphs.call("double", lambda given: {"y": 2 * given["x"]}, {"x": x})["y"]


def capturing(function):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        function()
    return graph


def on_a_thread(function):
    return ThreadPoolExecutor(1).submit(function).result()


def mixed_devices():
    return ones() + torch.ones(4)


def mixed_devices_on_a_thread():
    on_a_thread(mixed_devices)


def a_card_index_into_the_host():
    return torch.ones(4)[ones().long()]


def numpy_of_a_card_tensor():
    ones().numpy()


def a_host_tensor_for_a_kernel():
    from esmkernels.gpu.linear import linear

    linear(ones()[None], torch.ones(2, 4), torch.ones(2))


def a_number_read_in_a_capture():
    x = ones()
    capturing(lambda: float(x.sum()))


def an_upload_in_a_capture():
    capturing(lambda: torch.tensor([1.0], device="cuda"))


def a_list_as_an_index_in_a_capture():
    x = ones()
    capturing(lambda: x[[0, 1]])


def a_graph_collected_in_a_capture():
    cycle = [capturing(ones)]
    cycle.append(cycle)
    del cycle
    capturing(gc.collect)


def a_replay_of_freed_memory():
    held = [ones()]
    graph = capturing(lambda: held[0] + 1)
    held.clear()
    graph.replay()


def a_frame_that_history_holds_over_a_replay():
    graphs = Graphs()
    frame = doubled(graphs, ones()).unbind(0)[0]
    doubled(graphs, ones())
    return frame + 1


def a_restart_that_copies_after_the_next_replay():
    graphs = Graphs()
    fetch = to_host(doubled(graphs, ones()))
    doubled(graphs, ones())
    on_a_thread(fetch)


def a_restart_that_may_still_be_copying_at_the_next_replay():
    graphs = Graphs()
    on_a_thread(to_host(doubled(graphs, ones())))
    doubled(graphs, ones())


def another_stream_with_no_wait():
    x = ones()
    with torch.cuda.stream(torch.cuda.Stream()):
        x.cpu()


def a_download_read_too_soon():
    return ones().to("cpu", non_blocking=True) + 1


def a_copy_on_the_stream_that_is_being_captured():
    x = ones()

    def copy():
        made.synchronize()
        for _ in range(card.POOL):
            with torch.cuda.stream(torch.cuda.Stream()):
                x.cpu()

    (made := torch.cuda.Event()).record()
    capturing(lambda: on_a_thread(copy))


def nccl_with_a_host_tensor():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(torch.ones(4), group=dist.new_group(backend="nccl"))


def nothing_wrong():
    graphs = Graphs()
    first = to_host(doubled(graphs, ones()).clone())
    second = doubled(graphs, 3 * ones())
    assert on_a_thread(first).tolist() == [2] * 4 and second.tolist() == [6] * 4 and second.is_cuda


def a_thread_that_never_set_its_device():
    card._in_use.clear()
    torch.cuda.set_device(1)
    x = ones()
    on_a_thread(lambda: torch.ones(4).pin_memory().to(x.device))


if __name__ == "__main__":
    gc.disable()
    helpers = (ones, doubled, capturing, on_a_thread)
    found = {}
    for name, plant in list(globals().items()):
        if getattr(plant, "__module__", "") == "__main__" and plant not in helpers:
            faults = []
            card.log = lambda kind, text="", faults=faults: kind == "fault" and faults.append(text)
            with suppress(card.Fault):
                plant()
            found[name] = faults[0] if faults else ""
    print(json.dumps(found))
