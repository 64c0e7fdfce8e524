"""The engine: schedule, launch, commit."""

import os
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from inferd.config import EngineConfig
from inferd.engine.commands import Decode, Prefill, StepResult, TransferCommand
from inferd.engine.execution.place import choose_device
from inferd.engine.execution.results import Pending
from inferd.engine.execution.worker import Worker
from inferd.engine.lifeline import fail
from inferd.engine.messages import EngineInfo, Forgot, GivePixels, ImageSupport, Output, Request, Stats, WantPixels
from inferd.engine.ranks import Followers, leader_place
from inferd.engine.scheduling.batching import Batch
from inferd.engine.scheduling.caching.cache import Cache
from inferd.engine.scheduling.caching.forgetting import Forgetter
from inferd.engine.scheduling.origins import Origin
from inferd.engine.scheduling.pace import Work
from inferd.engine.scheduling.scheduler import Scheduler
from inferd.engine.scheduling.sequence import Sequence
from inferd.engine.scheduling.transfers import Transfers
from inferd.models.loading import open_model
from inferd.text.grammars.grammar import Grammar
from inferd.text.grammars.matcher import GrammarCompiler, GrammarError, Matcher
from inferd.weights.files import ModelFiles
from kvd.client import root_key, tenant_label

POLL_S = 1e-4
_STORE_PATIENCE_S = 1.0
"""A reply's end waits this long for its stores, so that a client that has its answer can count on a hit."""


class Engine:
    """Call `collect` and `launch` in turn. Neither waits for the device or for kvd."""

    def __init__(self, config: EngineConfig, on_rank_death: Callable[[str], None] = fail) -> None:
        place = leader_place(config)
        device = choose_device(config, place)
        source = open_model(config, device.type)
        self._compiler = ThreadPoolExecutor(1)  # A large schema takes up to a second, which no step should wait for.
        self._compiling: dict[int, tuple[Request, Origin, Future[Matcher]]] = {}
        self._grammars = None
        if config.tokenizer is not None:
            tokenizer = str(ModelFiles.of_tokenizer(config).with_tokenizer())
            self._grammars = self._compiler.submit(GrammarCompiler, tokenizer, source.spec.vocab_size)
        self._followers = Followers(config, place, device, on_rank_death)
        self.worker = Worker(config, source, place, device)
        plan = self.worker.plan
        self._transfers = Transfers(self._send, place.size) if self.worker.offload else None
        cache = Cache(plan.spec.groups, plan.units)
        self.scheduler = Scheduler(plan.limits, cache, self._transfers, config.always_load_hits)
        for tokens, seconds in self.worker.timed_prefills:
            self.scheduler.costs.learn_prefill(Work(tokens, tokens**2 / 2), seconds)
        self._forgetter = Forgetter(self.scheduler.cache, self.scheduler.publisher)
        self.info = EngineInfo(
            max_model_len=plan.limits.max_model_len,
            max_num_seqs=plan.limits.max_seqs,
            vocab_size=plan.spec.vocab_size,
            device=device.type,
            why_no_images=plan.why_no_images,
        )
        if plan.tower:
            self.info.images = ImageSupport(
                token_id=plan.tower.image_token_id,
                token_side_pixels=plan.tower.token_side_pixels,
                max_tokens=plan.limits.max_image_tokens,
            )
        self._gallery = self.worker.gallery
        self._pending: deque[Pending[StepResult]] = deque()
        self._drafts: Pending[list[list[int]]] | None = None
        """Of a step that awaits its masks."""
        self._held: Batch | None = None
        self._shares_prefixes = config.enable_prefix_caching
        self._endings: list[tuple[float, Sequence, Output]] = []
        self._changed = False
        self.on_forgot: Callable[[Forgot], object] = lambda forgot: None
        self.on_want_pixels: Callable[[WantPixels], object] = lambda wanted: None

    @property
    def is_idle(self) -> bool:
        is_pending = self._endings or self._compiling or (self._gallery and self._gallery.is_busy)
        return self.scheduler.is_idle and self._forgetter.is_idle and not is_pending

    @property
    def awaits_only_kvd(self) -> bool:
        """Then only one of the `bells` or a new request brings work, apart from watching a slow tier."""
        is_busy = (
            self._changed or self.scheduler.in_flight or self._compiling or (self._gallery and self._gallery.is_busy)
        )
        return bool(self.worker.offload and self.worker.offload.under_way) and not is_busy

    @property
    def bells(self) -> list[int]:
        """Descriptors of which one is readable when a rank's transfer has ended."""
        return [self.worker.offload.bell, *self._followers.bells] if self.worker.offload else []

    def add(self, request: Request) -> None:
        tenant = tenant_label(request.cache_salt) if request.tenant is None else request.tenant
        origin = self._forgetter.new_origin(tenant)
        if request.grammar is None:
            self._enqueue(request, origin, None)
        else:
            self._compiling[request.id] = (
                request,
                origin,
                self._compiler.submit(self._matcher, request.grammar, request.stop_token_ids),
            )

    def give_pixels(self, given: GivePixels) -> None:
        assert self._gallery is not None
        self._gallery.give(given)
        self._changed = True

    def stop(self, request_id: int, kept_tokens: int) -> None:
        if compiling := self._compiling.pop(request_id, None):
            compiling[-1].cancel()
        self.scheduler.stop(request_id, kept_tokens)
        self._changed = True

    def collect(self) -> list[Output]:
        """Commits the transfers and steps that have finished."""
        self._collect_transfers()
        if offload := self.worker.offload:
            self._changed |= self.scheduler.admission.slow_hits.observe(offload.report(time.monotonic()))
        self._collect_images()
        self._forget()
        outputs = self._collect_grammars()
        now = time.monotonic()
        while self._pending and self._pending[0].is_done():
            self._changed = True
            for seq, output in self.scheduler.commit(self._pending.popleft().result()):
                if output.finish:
                    self._endings.append((now + _STORE_PATIENCE_S, seq, output))
                else:
                    outputs.append(output)
        endings, self._endings = self._endings, []
        for deadline, seq, output in endings:
            if seq.stores_under_way and now < deadline:
                self._endings.append((deadline, seq, output))
            else:
                outputs.append(output)
        return outputs

    def launch(self) -> bool:
        """Starts or completes a step, if it can."""
        if self._drafts is not None:
            return self._launch_masks(self._drafts)
        if not self._changed:
            return False
        if batch := self._held or self.scheduler.schedule():
            self._held = batch if batch.awaits_earlier_steps and self._pending else None
            if self._held:
                return False
            started_s = time.monotonic()
            self._launch_step(batch)
            self.scheduler.learn_launch(time.monotonic() - started_s)
        self._changed = batch is not None
        if self._gallery:
            self._gallery.prepare(self.scheduler.admission.running)
            self._collect_images()
        return batch is not None

    def reset_prefix_cache(self) -> None:
        self._finish_stores()
        for pool in self.scheduler.cache.pools:
            pool.forget()

    def stats(self) -> Stats:
        stats = self.scheduler.stats(kvd_attached=bool(self.worker.offload and self.worker.offload.client.attached))
        stats.encoded_images = self._gallery.encoded if self._gallery else 0
        return stats

    def close(self) -> None:
        self._finish_stores()
        self._compiler.shutdown(cancel_futures=True)
        self._followers.close()
        self.worker.close()

    def _forget(self) -> None:
        """A notice is confirmed by a later call than the one that takes it, so the server hears of it first."""
        self._forgetter.confirm()
        while self.worker.forgettings:
            self._forgetter.forget(notice := self.worker.forgettings.popleft())
            self.on_forgot(Forgot(notice.scope))

    def _enqueue(self, request: Request, origin: Origin, matcher: Matcher | None) -> None:
        root = root_key(model=self.worker.root, salt=request.cache_salt)
        # Under a root of its own, a request still finds its blocks after preemption, and no other request does.
        root = root if self._shares_prefixes else os.urandom(len(root))
        tower = self.worker.space.model.tower
        self.scheduler.add(Sequence(request, root, matcher, origin, tower.identity if tower else ""))
        self._changed = True

    def _matcher(self, grammar: Grammar, stop_token_ids: list[int]) -> Matcher:
        if self._grammars is None:
            raise GrammarError("a grammar needs a tokenizer, and the server was started without one")
        return self._grammars.result().matcher(grammar, stop_token_ids)

    def _collect_grammars(self) -> list[Output]:
        """Returns the errors."""
        errors = []
        for request, origin, matcher in [entry for entry in self._compiling.values() if entry[-1].done()]:
            del self._compiling[request.id]
            try:
                self._enqueue(request, origin, matcher.result())
            except GrammarError as error:
                errors.append(Output(request.id, [], "error", str(error)))
        return errors

    def _launch_step(self, batch: Batch) -> None:
        step = batch.step
        if isinstance(step, Prefill):
            step.masks = batch.masks([[] for _ in step.chunks])
        self._followers.send(step)
        if isinstance(step, Decode) and step.awaits_masks:
            self._drafts = self.worker.launch_without_masks(step)
        else:
            self._pending.append(self.worker.launch(step))

    def _launch_masks(self, drafts: Pending[list[list[int]]]) -> bool:
        if self._pending or not drafts.is_done():
            return False
        masks = self.scheduler.in_flight[0].masks(drafts.result())
        self._followers.send(masks)
        self._pending.append(self.worker.launch_masks(masks))
        self._drafts = None
        return True

    def _send(self, command: TransferCommand) -> None:
        self._followers.send(command)
        self.worker.transfer(command)

    def _collect_transfers(self) -> None:
        if self._transfers:
            for done in self.worker.poll() + self._followers.poll():
                self._transfers.collect(done)
                self._changed = True
            self.scheduler.publisher.flush()

    def _collect_images(self) -> None:
        if self._gallery and self._gallery.poll(self.on_want_pixels):
            self._changed = True

    def _finish_stores(self) -> None:
        """kvd's client ends every store in bounded time."""
        if self._gallery:
            self._gallery.finish_stores()
        self.scheduler.publisher.flush()
        under_way = self.scheduler.publisher.stores_under_way
        waited_for = set(under_way)
        while waited_for & under_way:
            time.sleep(POLL_S)
            self._collect_transfers()
