"""Episodes as CUDA graphs. Launched one by one, their small kernels leave a GPU mostly idle."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from raymeta.meta.devices import Seed

Outputs = dict[str, Tensor]
# From inputs and a seed for each batch. It must not wait for the GPU, nor copy to it.
Work = Callable[[Any, Sequence[Seed]], Outputs]

_MOST_RECORDINGS = 48  # in a lane; further shapes run unrecorded


class Lane:
    """A stream with memory of its own, so that its work can overlap another lane's."""

    def __init__(self, device: torch.device) -> None:
        self.stream, self.pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self.buffers: dict[Hashable, Tensor] = {}
        self.outputs: dict[Hashable, Outputs] = {}
        self.recordings: dict[Hashable, _Recording] = {}

    def start(self, name: Hashable, work: Work, inputs: Any, seeds: Sequence[int]) -> Outputs:
        """The outputs are ready once the device is synchronised, and last until the next start.

        Work of one name, on inputs of the same shapes, is recorded when it comes again.
        """
        leaves, structure = tree_flatten(inputs)
        key = (
            name,
            str(structure),
            *(own.shape if isinstance(own, Tensor) else own for own in leaves),
        )
        if key not in self.recordings:
            if key not in self.outputs or len(self.recordings) == _MOST_RECORDINGS:
                return self._run_unrecorded(key, work, inputs, seeds)
            self.recordings[key] = _Recording(self, work, inputs, len(seeds), self.outputs[key])
        self.recordings[key].replay(self.stream, inputs, seeds)
        return self.outputs[key]

    def _run_unrecorded(
        self, key: Hashable, work: Work, inputs: Any, seeds: Sequence[int]
    ) -> Outputs:
        """Also sets up what libraries keep for a stream, which a recording must not own."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            results = work(inputs, seeds)
            for name, own in results.items():
                if (name, own.shape) not in self.buffers:
                    self.buffers[name, own.shape] = own.new_empty(own.shape)
            self.outputs[key] = {
                name: self.buffers[name, own.shape] for name, own in results.items()
            }
            _copy(results, self.outputs[key])
        self.stream.synchronize()
        return self.outputs[key]


class _Recording:
    def __init__(self, lane: Lane, work: Work, inputs: Any, seeds: int, outputs: Outputs) -> None:
        self.inputs = tree_map_only(Tensor, Tensor.clone, inputs)
        self.graph = torch.cuda.CUDAGraph()
        self.generators = [torch.Generator(lane.stream.device) for _ in range(seeds)]
        for generator in self.generators:
            self.graph.register_generator_state(generator)
        # Under the default mode, a call from NCCL's watchdog thread would spoil the recording.
        with torch.cuda.graph(self.graph, lane.pool, lane.stream, "thread_local"):
            _copy(work(self.inputs, self.generators), outputs)

    def replay(self, stream: torch.cuda.Stream, inputs: Any, seeds: Sequence[int]) -> None:
        _copy(inputs, self.inputs)
        for generator, seed in zip(self.generators, seeds, strict=True):
            generator.manual_seed(seed)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.graph.replay()


def _copy(source: Any, target: Any) -> None:
    torch._foreach_copy_(_tensors(target), _tensors(source))


def _tensors(tree: Any) -> list[Tensor]:
    return [own for own in tree_leaves(tree) if isinstance(own, Tensor)]
