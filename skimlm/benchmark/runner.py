"""Checking, then timing, every case of a benchmark."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, partial
from inspect import signature
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from hydra.utils import get_method

from skimlm.benchmark import timing
from skimlm.benchmark.calls import Call, Checker, exact_results, results
from skimlm.benchmark.config import BenchmarkConfig, Sweep
from skimlm.benchmark.llama import llama_work
from skimlm.benchmark.peers import PEERS, Peer, Refused, Rival
from skimlm.benchmark.rows import OURS, TUNED, KernelShare, Timing
from skimlm.benchmark.workloads import DECODE_RUNS, DECODE_STEPS, Work, Workload, op_work
from skimlm.conf import preset_shape
from skimlm.data.puzzles import stretch
from skimlm.data.sources import builtin_prose
from skimlm.data.tokenizer import ByteTokenizer
from skimlm.errors import UserError, WrongResult, first_line, is_out_of_memory
from skimlm.model.build import build_model
from skimlm.model.config import ModelConfig
from skimlm.model.ops.backend import resolve_backend, wants_compiling
from skimlm.runs.saved_model import SavedModel
from skimlm.system.hardware import pick_device, pick_dtype

PRESET_VOCABULARY = 49152  # the docs' sizes for every preset but the tiny one, which is meant for bytes
DEFAULT_SHAPES = {"cuda": ["16/4/64"], "cpu": ["4/1/64"]}
DEFAULT_LENGTHS = {"cuda": [2048, 4096, 8192, 16384, 32768, 65536], "cpu": [1024, 2048, 4096, 8192]}
PASSES = {"forward": 1, "backward": 2.5, "train": 3.5, "decode": 1}  # of a forward's FLOPs, as FlashAttention counts
LLAMA_LIKE: dict[str, Any] = dict(qk_norm=False, tie_embeddings=True, rope_theta=1e4, norm_eps=1e-6)
INFERENCE = "prefill", "decode", "generate"


class Case(NamedTuple):
    sweep: Sweep
    shape: str
    length: int
    attention: str


def _peer(name: str) -> Peer:
    if len(signature(function := get_method(name)).parameters) != 1:
        raise ValueError(f"{name} must take one argument, the call")
    return function


def reason(error: Exception) -> str:
    """Why a row has no time."""
    if is_out_of_memory(error):
        return "out of memory"
    return ("WRONG: " if isinstance(error, WrongResult) else "") + first_line(error)[:240]


class Runner:
    def __init__(self, config: BenchmarkConfig, attentions: Mapping[str, dict[str, Any]]) -> None:
        self.config = config
        self.attentions = attentions
        self.started = time.monotonic()
        self.device = torch.empty(0, device=pick_device(config.device)).device  # with its index, as tiles are filed
        self.dtype = pick_dtype(config.precision, self.device)
        self.backend = resolve_backend(config.backend, self.device)
        try:
            self.peers = [*PEERS[self.device.type], *map(_peer, config.peers)]
        except (ImportError, ValueError) as error:
            raise UserError(
                f"peers: {first_line(error)}; name functions on PYTHONPATH, as in module.function"
            ) from error
        self.saved = SavedModel.open(config.checkpoint, config.trust_code) if config.checkpoint else None
        self.tokenizer = self.saved.tokenizer if self.saved else ByteTokenizer()
        self.compiled = wants_compiling(config.compile, config.backend, self.device)
        for case in self.cases():
            self.model_config(case.sweep, case.shape)

    def cases(self) -> list[Case]:
        return [
            Case(sweep, *case)
            for sweep in self.config.sweeps()
            for case in product(
                self._own_shape(sweep) or sweep.shapes or DEFAULT_SHAPES[self.device.type],
                sweep.lengths or DEFAULT_LENGTHS[self.device.type],
                sweep.attentions,
            )
        ]

    def _given_model(self, sweep: Sweep) -> ModelConfig | None:
        if self.saved:
            return self.saved.config
        return ModelConfig(**preset_shape(sweep.preset), **LLAMA_LIKE) if sweep.preset else None

    def _own_shape(self, sweep: Sweep) -> list[str]:
        return [f"{given.heads}/{given.kv_heads}/{given.head_dim}"] if (given := self._given_model(sweep)) else []

    def model_config(self, sweep: Sweep, shape: str) -> ModelConfig:
        if given := self._given_model(sweep):
            return given
        heads, kv_heads, head_dim = map(int, shape.split("/"))
        dim = min(heads * head_dim, 2048)
        return ModelConfig(
            layers=sweep.layers if "step" in sweep.levels else 1,
            dim=dim, heads=heads, kv_heads=kv_heads, head_dim=head_dim, mlp_dim=3 * dim,
            **LLAMA_LIKE,
        )  # fmt: skip

    def workload(self, sweep: Sweep, shape: str, length: int, attention: str) -> Workload:
        settings = self.attentions[attention]
        saved = self.saved
        if saved:
            same = saved.attention["_target_"] == settings["_target_"]
            model = saved.build(self.backend) if same else saved.converted(saved.config, settings, self.backend)[0]
        else:
            usual = PRESET_VOCABULARY if sweep.preset not in (None, "tiny") else 0
            vocab_size = max(sweep.vocab_size or usual, len(self.tokenizer))
            model = build_model(
                self.model_config(sweep, shape), settings, vocab_size, backend=self.backend, trust_code=True
            )
        model.train().recompute = sweep.recompute
        rng = np.random.default_rng(0)
        noise = sweep.inputs == "random" and not saved
        tokens = (
            rng.integers(len(self.tokenizer), size=sweep.batch * length)
            if noise
            else stretch(self._text(), 0, sweep.batch * length)
        )
        ids = torch.from_numpy(tokens.astype(np.int64)).view(sweep.batch, length).to(self.device)
        boundaries = None
        if sweep.documents > 1:
            boundaries = torch.zeros_like(ids, dtype=torch.bool)
            boundaries[:, rng.choice(np.arange(1, length), min(sweep.documents, length) - 1, replace=False)] = True
        torch.manual_seed(0)
        return Workload(model.to(self.device), ids, boundaries, self.dtype, sweep.decode_batch, self.compiled, noise)

    def is_out_of_time(self) -> bool:
        return time.monotonic() - self.started > 60 * (self.config.max_minutes or float("inf"))

    def default_tiles(self) -> AbstractContextManager[None]:
        if self.backend != "fused":
            return nullcontext()
        from skimlm.model.ops.kernels.tiles import in_place_of_tuned

        return in_place_of_tuned(self.device, {})

    def measure(self, case: Case, kernel: str = OURS) -> Iterator[Timing]:
        """A row for each phase and level, and for each peer. Whatever goes wrong costs only its own row."""
        sweep, shape, length, attention = case
        inputs = "text" if self.saved else sweep.inputs
        out_of_time = self.is_out_of_time()
        with_peers = sweep.with_peers and kernel == OURS
        workload = cache(partial(self.workload, sweep, shape, length, attention))
        recorded = cache(lambda phase: workload().calls(phase))
        rivals = cache(lambda peer, call: list(peer(call)))
        # Tuned tiles are held to the default ones, which have been held to the slow reference.
        checker = Checker(self._default_results if kernel == TUNED else exact_results)
        # Inference comes last, because it casts the weights.
        for phase, level in sorted(sweep.jobs, key=lambda job: job[0] in INFERENCE):
            batch = sweep.decode_batch if phase == "decode" else sweep.batch
            row = Timing(shape, inputs, sweep.documents, batch, length, attention, level, phase, kernel)
            if out_of_time:
                yield replace(row, failure="not run: max_minutes had passed")
                continue
            try:
                if phase in INFERENCE:
                    workload().model.to(self.dtype)
                calls = recorded("decode" if phase == "decode" else "train")
                for call in calls:
                    checker.check(call, call)
                yield self._time_ours(row, workload(), calls)
            except Exception as error:
                limit = is_out_of_memory(error) or type(error) is UserError
                yield replace(row, failure=reason(error), our_fault=not limit)
                continue
            if with_peers and level == "step" and attention == "dense" and phase in ("train", "decode", "generate"):
                yield self._time_peer(replace(row, kernel="transformers"), partial(llama_work, workload(), phase))
            if with_peers and level == "op" and len(calls) == 1:
                yield from self._time_rivals(row, rivals, calls[0], checker)

    def _time_rivals(
        self, row: Timing, rivals: Callable[[Peer, Call], list[Rival]], call: Call, checker: Checker
    ) -> Iterator[Timing]:
        def checked_work(rival: Rival) -> Work:
            checker.check(rival.call, rival.equals)
            return op_work([rival.call], row.phase)

        for peer in self.peers:
            try:
                for rival in rivals(peer, call):
                    yield self._time_peer(replace(row, kernel=rival.name), partial(checked_work, rival))
            except Exception as error:
                yield replace(row, kernel=peer.__name__, failure=reason(error), refused=isinstance(error, Refused))

    def _default_results(self, call: Call) -> list[torch.Tensor]:
        with self.default_tiles():
            return results(call)

    def _time_ours(self, row: Timing, workload: Workload, calls: list[Call]) -> Timing:
        if row.level != "op":
            return self._time(row, workload.layer(row.phase) if row.level == "layer" else workload.step(row.phase))
        work = op_work(calls, row.phase)
        flops = sum(call.forward_flops() for call in calls) * PASSES[row.phase]
        row = self._time(row, work)
        kernels = self._profile(work, calls) if row.phase == "train" else []
        return replace(row, tflops=row.ms and flops / row.ms / 1e9, kernels=kernels)

    def _time_peer(self, row: Timing, prepare: Callable[[], Work]) -> Timing:
        try:
            return self._time(row, prepare())
        except Exception as error:  # a peer fails in whatever way it likes
            return replace(row, failure=reason(error))

    def _time(self, row: Timing, work: Work) -> Timing:
        seconds = self.config.seconds
        graphed = row.phase == "decode" and self.backend == "fused"
        if (row.level, row.phase) == ("step", "decode"):  # which brings its own graphs, and they hide its memory
            ms = timing.milliseconds(work, self.device, seconds, DECODE_RUNS) / DECODE_STEPS
            return replace(row, ms=ms, peak_bytes=None if graphed else timing.peak_bytes(work, self.device))
        ms = timing.milliseconds(timing.as_graph(work, self.device) if graphed else work, self.device, seconds)
        return replace(row, ms=ms, peak_bytes=timing.peak_bytes(work, self.device))

    def _profile(self, work: Work, calls: list[Call]) -> list[KernelShare]:
        times, flops = timing.kernel_times(work, self.device)
        flops += sum((call.kernel_flops() for call in calls), Counter[str]())
        return [
            {"name": name, "ms": us / 1e3, "share": us / times.total(), "tflops": flops[name] / us / 1e6 or None}
            for name, us in times.most_common(10)
            if us
        ]

    def _text(self) -> np.ndarray:
        folder = self.saved.folder if self.saved else None
        return self.tokenizer.encode_batch([folder.read_validation() if folder else builtin_prose()])[0]
