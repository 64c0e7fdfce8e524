"""With images too the engine says what transformers says, and what a cache covers never meets the tower again."""

import contextlib
import itertools
import json
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import msgspec
import pytest
import torch
from safetensors.torch import load_file, save_file

from inferd.config import KvEvents
from inferd.engine.execution import gallery
from inferd.engine.kv_events.announcer import Announcer
from inferd.engine.kv_events.wire import Sockets
from kvd import protocol
from kvd.tenants import tenant_id
from tests.support import seeing
from tests.support.engines.engine import DEVICES, running
from tests.support.engines.forked_ranks import fork_ranks
from tests.support.seeing import Image, Prompt, Viewer
from tests.support.serving.router import TOPIC, Router
from tests.support.serving.server import wait_for

WIDE, TALL, SMALL = Image(1, 7, 19), Image(2, 11, 6), Image(3, 1, 2)
# The first image is longer than Gemma's window. The last block boundary, at 320, lies within the last image.
CHAT = Prompt(50, WIDE, 2, SMALL, 80, TALL, 9)


def serving(name, kvd=None, **settings):
    return running(seeing.checkpoint(name), kvd, **{"max_image_tokens": 140} | settings)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", seeing.NAMES)
def test_cold_cached_and_restored_after_a_restart(name, device, kvd):
    with serving(name, kvd, device=device) as driver:
        viewer = Viewer(name, driver)
        driver.poison()
        for cached, encoded in (({}, CHAT.images), ({"gpu": 320}, [])):
            reply, asked = viewer.ask(CHAT, 50, cache_salt=device)
            assert (reply.cached, asked) == (cached, encoded)

    with serving(name, kvd, device=device, max_num_batched_tokens=50) as driver:
        viewer = Viewer(name, driver)
        driver.poison()
        again, asked = viewer.ask(CHAT, 50, cache_salt=device)
        assert (again.tokens, again.cached, asked) == (reply.tokens, {"ram": 320}, [])
        # The hit ends in text, which a GPU computes in a padded graph, and a new image follows in the next turn.
        for more, encoded in (((), []), ((Image(4, 3, 5), 3), [Image(4, 3, 5)])):
            driver.poison()
            turn, asked = viewer.ask(Prompt(*CHAT.parts, reply.tokens, *more), cache_salt=device)
            assert (turn.cached, asked) == ({"ram": 384}, encoded)
        # An agent has dropped an old screenshot, so no block hits. Steps now end within the images.
        driver.poison()
        edited, asked = viewer.ask(Prompt(21, TALL, 1, WIDE, 70), cache_salt=device)
        assert (edited.cached, asked) == ({}, [])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
def test_beside_other_requests_and_preempted(name, device):
    prompts = [Prompt(40, TALL, 14), Prompt(125), Prompt(1, SMALL, 60, Image(5, 5, 12), 2)]
    with serving(name, device=device, max_num_batched_tokens=80) as driver:
        viewer = Viewer(name, driver)
        driver.poison()
        pool = driver.pool("global" if "gemma" in name else "attention")
        taken = [pool.allocate() for _ in range(pool.available - 8)]
        ids = [viewer.submit(prompt, 24) for prompt in prompts]
        driver.run_until(lambda: driver.engine.is_idle)
        assert driver.engine.stats().preemptions > 0
        for page in taken:
            pool.release(page)

        # These decode while a prompt with images is computed, and another leaves before its pixels come.
        ids += [viewer.submit(prompt, 30) for prompt in prompts[:2]]
        driver.run_until(lambda: driver.replies[ids[-1]].tokens)
        driver.engine.on_want_pixels = (wanted := []).append
        leaver = viewer.submit(Prompt(3, WIDE, 1), 1)
        driver.run_until(lambda: wanted)
        driver.engine.stop(leaver, 0)
        driver.engine.on_want_pixels = viewer.give
        ids.append(viewer.submit(CHAT, 3))
        driver.turn()
        viewer.give(wanted[0])
        driver.drain()
        for request_id in ids:
            viewer.checked(request_id)

        scored, _ = viewer.ask(CHAT, 1, prompt_logprobs=0)
        expected = seeing.logprobs(name, CHAT)[range(len(CHAT.tokens) - 1), CHAT.tokens[1:]]
        got = torch.tensor([entry.chosen for entry in scored.prompt_logprobs])
        torch.testing.assert_close(got, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
def test_only_the_same_image_in_the_same_place_hits(name, kvd):
    def hit_and_asked(*parts, salt="same"):
        reply, asked = viewer.ask(Prompt(*parts), 1, cache_salt=salt)
        return reply.hit_end.known_tokens, asked

    with serving(name, kvd) as driver:
        viewer = Viewer(name, driver)
        assert hit_and_asked(70, TALL, 60) == (0, [TALL])
        assert hit_and_asked(70, TALL, 60) == (192, [])
        for other in (Image(9, 11, 6), Image(2, 6, 11)):
            assert hit_and_asked(70, other, 60) == (64, [other])
        assert hit_and_asked(70, TALL, 60, salt="other") == (0, [TALL])
        as_text = driver.generate(Prompt(70, TALL, 60).tokens, 1, cache_salt="same")
        assert as_text.hit_end.known_tokens == 64


@pytest.mark.parametrize("device", DEVICES)
def test_drafts_follow_the_images_positions(device, kvd):
    def draft(step):
        length = int(driver.engine.worker.space.lengths[step.rows[0]])
        first_drafts[length] = int((drafted := real_draft(step))[0, 0])
        return drafted

    settings = {"device": device, "num_speculative_tokens": 3, "max_num_batched_tokens": 100}
    with serving("qwen3_5", kvd, **settings) as driver:
        real_draft, driver.engine.worker.decoder.draft = driver.engine.worker.decoder.draft, draft
        for cached in ({}, {"ram": 320}):
            first_drafts = {}
            driver.poison()
            reply, _ = Viewer("qwen3_5", driver).ask(CHAT, 30, cache_salt=f"drafts on {device}")
            logits = seeing.draft_logits("qwen3_5", CHAT, reply.tokens)
            gaps = [row.max() - row[first_drafts[at]] for at, row in enumerate(logits, 1) if at in first_drafts]
            assert reply.cached == cached and len(gaps) > 20 and max(gaps) < 1e-3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4"])
def test_two_ranks_write_what_one_reads(name, device, kvd, monkeypatch):
    if device == "cpu":
        fork_ranks(monkeypatch)
    monkeypatch.setenv("INFERD_SHARE_GPU", "1")
    settings = {"device": device, "num_speculative_tokens": 2 * name.startswith("qwen"), "max_num_batched_tokens": 150}
    for ranks, expected in ((2, ({}, CHAT.images)), (1, ({"ram": 320}, []))):
        with serving(name, kvd, tensor_parallel_size=ranks, **settings) as driver:
            reply, asked = Viewer(name, driver).ask(CHAT, cache_salt=f"ranks on {device}")
            assert (reply.cached, asked) == expected


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", seeing.WIDE_NAMES)
def test_bf16_at_real_head_sizes_and_a_repeat_to_the_bit(name, device, kvd):
    with serving(name, kvd, device=device, dtype="bfloat16", max_num_batched_tokens=1024) as driver:
        viewer, replies = Viewer(name, driver), []
        for _ in range(2):
            driver.poison()
            replies.append(viewer.ask(CHAT, 4, tolerance=0.15, cache_salt=device)[0])
    assert replies[1].cached == {"ram": 320} and replies[1].logprobs == replies[0].logprobs


def test_an_image_is_encoded_again_once_it_is_forgotten_or_kvd_is_slow(daemon, monkeypatch):
    with serving("qwen3_5", daemon.directory) as driver, ThreadPoolExecutor(1) as operator:
        viewer, prompt = Viewer("qwen3_5", driver), Prompt(3, SMALL, 3)
        assert [viewer.ask(prompt, 1, cache_salt="alice")[1] for _ in range(2)] == [[SMALL], []]
        answer = operator.submit(daemon.ask, protocol.EvictTenant(tenant_id("alice")))
        driver.run_until(answer.done)
        assert (answer.result().objects, answer.result().engines, answer.result().other_engines) == (1, 1, 0)
        assert viewer.ask(prompt, 1, cache_salt="alice")[1] == [SMALL]
        monkeypatch.setattr(gallery, "LOAD_PATIENCE_S", 0.05)
        monkeypatch.setattr(gallery.EmbeddingStore, "load", lambda *_: Future())
        assert viewer.ask(prompt, 1, cache_salt="alice")[1] == [SMALL]


@pytest.mark.parametrize("gap_tokens", [1, 100], ids=["in one step", "in several"])
def test_embeddings_that_wait_for_kvd_are_bounded_by_their_bytes(kvd, monkeypatch, gap_tokens):
    def stored_tokens(*images):
        """Of the images that kvd is given, if it finishes with none before the last is encoded."""

        def store(self, key, embeddings, origin):
            stored.append(len(embeddings))
            return SimpleNamespace(done=lambda: worker.gallery.encoded == last, result=lambda: None)

        stored, last = [], worker.gallery.encoded + len(images)
        monkeypatch.setattr(gallery.EmbeddingStore, "store", store)
        prompt = Prompt(3, *(part for image in images for part in (image, gap_tokens)))
        Viewer("qwen3_5", driver).ask(prompt, 1, cache_salt=f"slow stores {gap_tokens}")
        return stored

    with serving("qwen3_5", kvd, max_num_batched_tokens=64) as driver:
        worker, spec = driver.engine.worker, driver.engine.worker.plan.spec
        monkeypatch.setattr(gallery, "MAX_UNSTORED_BYTES", 10 * spec.hidden_size * spec.dtype.itemsize)
        assert stored_tokens(Image(10, 2, 2), Image(11, 2, 2), Image(12, 2, 2), Image(13, 1, 2)) == [4, 4, 2]
        assert stored_tokens(Image(14, 4, 4), Image(15, 1, 2)) == [16]
        assert stored_tokens(Image(16, 2, 4), Image(17, 1, 2)) == [8, 2]


def test_a_tower_in_a_file_of_its_own_changes_the_keys_of_images_alone(tmp_path, kvd):
    shutil.copy(seeing.checkpoint("qwen3_5") / "config.json", tmp_path)
    stored = load_file(seeing.checkpoint("qwen3_5") / "model.safetensors")
    tower = {name: stored.pop(name) for name in list(stored) if "visual" in name}
    save_file(stored, tmp_path / "model.safetensors")
    files = dict.fromkeys(stored, "model.safetensors") | dict.fromkeys(tower, "tower.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    prompt = Prompt(70, TALL, 60)

    def known_tokens_without_images(why, **settings):
        with running(tmp_path, kvd, **settings) as driver:
            assert driver.engine.info.images is None and why in driver.engine.info.why_no_images
            return driver.generate(prompt.tokens[:70], 1).hit_end.known_tokens

    assert known_tokens_without_images("missing, first 'tower.safetensors'") == 0
    for revision, expected in ((0, (64, [TALL])), (0, (192, [])), (1, (64, [TALL]))):
        save_file(tower, tmp_path / "tower.safetensors", {"revision": str(revision)})
        with running(tmp_path, kvd) as driver:
            reply, asked = Viewer("qwen3_5", driver).ask(prompt, 1)
            assert (reply.hit_end.known_tokens, asked) == expected
    assert known_tokens_without_images("--language-model-only", language_model_only=True) == 64
    del tower["model.visual.merger.norm.bias"]
    save_file(tower, tmp_path / "tower.safetensors")
    assert known_tokens_without_images("lacks the tensor model.visual.merger.norm.bias") == 64


def announced(kvd, endpoint, prompts, blocks):
    """By their hash, the extra keys of the pages that a new engine reports in kvd."""

    def has_all():
        router.read()
        for event in (event for payload in router.payloads for event in msgspec.msgpack.decode(payload)[1]):
            if (event["type"], event.get("group_idx"), event.get("medium")) == ("BlockStored", 0, "CPU"):
                found.update(itertools.zip_longest(event["block_hashes"], event.get("extra_keys", ())))
        return len(found) == blocks

    found = {}
    with serving("qwen3_5", kvd) as driver, Router(endpoint) as router:
        sockets, client = Sockets(KvEvents(endpoint=endpoint, topic=TOPIC)), driver.engine.worker.offload.client
        with contextlib.closing(Announcer(sockets, driver.engine.scheduler, client)):
            for prompt in prompts:
                Viewer("qwen3_5", driver).ask(prompt, 1)
            wait_for(has_all)
    return found


def test_routers_can_tell_images_of_one_size_apart_also_after_a_restart(daemon):
    prompts = [Prompt(70, Image(seed, 8, 8), 130) for seed in (1, 2)]
    endpoint = f"ipc://{daemon.directory}-events"
    first, after_a_restart = (announced(daemon.directory, endpoint, sent, 7) for sent in (prompts, []))
    marks = [[[prompt.spans[0].digest.hex(), offset]] for prompt in prompts for offset in (6, -58)]
    assert sorted(filter(None, first.values())) == sorted(marks) and after_a_restart == first
