"""One rank: its share of the model and the cache, and its connection to kvd."""

import contextlib
import logging
import secrets
from collections import deque

import torch

from inferd.config import EngineConfig
from inferd.engine.commands import Decode, Done, Masks, Prefill, StepResult, TransferCommand
from inferd.engine.execution.decode import Decoder
from inferd.engine.execution.embedding_store import EmbeddingStore
from inferd.engine.execution.gallery import Gallery
from inferd.engine.execution.image_tokens import image_tokens
from inferd.engine.execution.offload import Offload, kvd_groups
from inferd.engine.execution.place import Place, private_pool_bytes, ranks_share_a_gpu, usable_bytes, verified_tokens
from inferd.engine.execution.prefill import PrefillGraphs, run_prefill
from inferd.engine.execution.results import Pending, Stopwatch
from inferd.engine.execution.storage import LAYOUT_VERSION
from inferd.engine.execution.warm_up import time_prefills, warm_up
from inferd.engine.execution.workspace import Workspace
from inferd.engine.limits import STEPS_IN_FLIGHT
from inferd.engine.planning import make_plan
from inferd.errors import StartupError
from inferd.models.cache_groups import BLOCK_TOKENS
from inferd.models.loading import ModelSource
from inferd.models.shard import Shard
from kvd.client import Client, Forgetting, KvdError, PrivateDaemon, root_key
from kvd.sizes import format_size

log = logging.getLogger("inferd")
_PRIVATE_ATTACH_S = 60.0
_SHARED_ATTACH_S = 1.0


class Worker:
    """Every rank makes one at the same time, and then gets the same commands in the same order."""

    def __init__(self, config: EngineConfig, source: ModelSource, place: Place, device: torch.device) -> None:
        self._resources = contextlib.ExitStack()
        self._events: deque[tuple[int, torch.cuda.Event | None]] = deque(maxlen=STEPS_IN_FLIGHT + 1)
        self._graphs = PrefillGraphs()
        self.offload: Offload | None = None
        self.timed_prefills: list[tuple[int, float]] = []
        """(tokens, seconds), where the first request may already have to weigh a slow tier against a recompute."""
        self.gallery: Gallery | None = None
        """On rank 0, if images are served."""
        self.forgettings: deque[Forgetting] = deque()
        """Filled by kvd's client, on rank 0 alone."""
        try:
            self._start(config, source, place, device)
        except BaseException as error:
            self.close()
            if isinstance(error, torch.OutOfMemoryError):
                raise StartupError(
                    f"the GPU ran out of memory while starting; lower --gpu-memory-utilization or "
                    f"--max-num-batched-tokens. {str(error).partition(' Of the allocated')[0]}"
                ) from error
            if isinstance(error, KvdError):
                raise StartupError(str(error)) from error
            raise

    @torch.inference_mode()
    def launch(self, step: Prefill | Decode) -> Pending[StepResult]:
        # The tower's time is left out of the step's, from which the scheduler learns what a token costs.
        images = image_tokens(self.space, step, self.gallery) if isinstance(step, Prefill) else None
        stopwatch = Stopwatch(self.space.device)
        if isinstance(step, Prefill):
            pending = run_prefill(self.space, self.decoder, step, self._graphs, images)
        else:
            self.decoder.draft(step)
            self.decoder.verify(step)
            pending = self.decoder.accept(step, Masks())
        return self._launched(step, stopwatch.time(pending))

    @torch.inference_mode()
    def launch_without_masks(self, step: Decode) -> Pending[list[list[int]]]:
        """Gives each row's drafts while the forward pass runs. `launch_masks` must come before any other step."""
        drafts = Pending({"drafts": self.decoder.draft(step)}, lambda values: values["drafts"])
        self.decoder.verify(step)
        self._awaiting_masks = step
        return drafts

    @torch.inference_mode()
    def launch_masks(self, masks: Masks) -> Pending[StepResult]:
        return self._launched(self._awaiting_masks, self.decoder.accept(self._awaiting_masks, masks))

    def transfer(self, command: TransferCommand) -> None:
        assert self.offload is not None
        self.offload.start(command)

    def poll(self) -> list[Done]:
        return self.offload.poll() if self.offload else []

    def close(self) -> None:
        self._resources.close()

    def _launched(self, step: Prefill | Decode, pending: Pending[StepResult]) -> Pending[StepResult]:
        self._events.append((step.number, pending.event))
        return pending

    def _start(self, config: EngineConfig, source: ModelSource, place: Place, device: torch.device) -> None:
        shard = Shard(place.rank, place.size)
        usable = min(shard.gather_objects(usable_bytes(config, place, device)))
        verified = min(shard.gather_objects(verified_tokens(device)))
        self.plan = plan = make_plan(config, source, device.type, usable, verified)
        log.info("%s", plan.table())
        directory = config.kvd_dir
        if directory is None and config.kv_offloading_bytes != 0 and place.local_rank == 0:
            daemon = self._resources.enter_context(PrivateDaemon(private_pool_bytes(config, device)))
            directory = str(daemon.directory)
            log.info("Started a private kvd with %s of RAM in %s.", format_size(daemon.size_bytes), directory)
        directory = shard.gather_objects(directory)[place.machine_ranks.start]
        team = shard.gather_objects(secrets.token_hex(16))[0]

        if not plan.tower:
            source.leave_out_tower(plan.why_no_images)
        model = source.load(device, shard)
        self.plan = make_plan(config, source, device.type, usable, verified)
        if self.plan.fixed != plan.fixed:
            log.info("The checkpoint's tensors take other room than its config implies. %s", self.plan.table())
        if plan.tower and not self.plan.tower:
            log.warning("Serving text only: %s", self.plan.why_no_images)
            model.tower = None
        plan = self.plan
        self.root = root_key(
            weights=model.weights_digest,
            model=plan.spec.identity,
            kv_dtype=str(plan.layout.kv_dtype),
            layout=LAYOUT_VERSION,
            block_tokens=BLOCK_TOKENS,
        )
        self.space = Workspace(model, plan, device, config.attention_backend)
        self.decoder = Decoder(self.space)
        store = None
        if directory is not None:
            groups = kvd_groups(self.space, place)
            name, on_forget = config.served_name or config.model, None if place.rank else self.forgettings.append
            client = Client(directory, self.root.hex(), groups, model=name, team=team, on_forget=on_forget)
            self._resources.callback(client.close)
            names, leads = [group.name for group in groups], place.local_rank == 0
            self.offload = Offload(client, names, leads, lambda step: dict(self._events).get(step))
            if model.tower:
                store = EmbeddingStore(client, team, plan, self.forgettings.append)
                self._resources.callback(store.close)
        if model.tower:
            self.gallery = Gallery(model.tower, plan, device, store)
        if device.type == "cuda":
            with torch.inference_mode():
                over_gloo = place.size > 1 and ranks_share_a_gpu()
                graphs = not config.enforce_eager and not over_gloo
                self._graphs = warm_up(self.space, self.decoder, graphs)
        for index, attention in self.space.attention.items():
            log.info("Attention for the group %s: %s", plan.spec.groups[index].name, attention.description)
        patience_s = _SHARED_ATTACH_S if config.kvd_dir else _PRIVATE_ATTACH_S
        if self.offload and not self.offload.client.wait_attached(patience_s):
            log.warning("No kvd answers in %r. Prompts are recomputed until one does.", directory)
        if self.offload and config.kvd_dir and not config.always_load_hits:
            client = self.offload.client
            if shard.gather_objects(bool(client.speeds) or not client.attached)[0]:
                self.timed_prefills = time_prefills(self.space, self.decoder, self._graphs)
