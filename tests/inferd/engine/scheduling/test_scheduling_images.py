"""The scheduler on a simulated device, with images whose tokens see each other, late pixels and the fewest pages."""

from collections import Counter
from random import Random

from inferd.engine.commands import Prefill
from inferd.engine.limits import Limits
from inferd.engine.messages import ImageSpan, Request
from inferd.engine.planning import _least_units
from inferd.engine.scheduling.caching.cache import Cache
from inferd.engine.scheduling.scheduler import Scheduler
from inferd.engine.scheduling.sequence import Phase, Sequence
from inferd.models.cache_groups import AttentionGroup
from tests.support.engines.simulated_device import SimulatedDevice, continuation

GROUPS = [AttentionGroup("global", 1, 1, 1, 16, 1.0), AttentionGroup("sliding", 1, 1, 1, 16, 1.0, window=100)]
LARGEST = 400


def random_request(random, number):
    prompt, spans = [], []
    while not spans or (len(prompt) < 700 and random.random() < 0.7):
        prompt += [random.randrange(2)] * random.choice([1, 64, 100])
        spans.append(ImageSpan(len(prompt), 1, random.choice([1, 63, 130, LARGEST]), b""))
        prompt += [250] * spans[-1].tokens
    prompt += [7] * random.choice([0, 3, 70])
    points = random.choice([None, [random.randint(0, len(prompt))]])
    return Request(id=number, prompt=prompt, images=spans, max_tokens=random.choice([1, 90]), resume_points=points)


def simulate(seed):
    random, seen = Random(seed), Counter()
    limits = Limits(1500, random.randint(1, 4), random.choice([LARGEST, 512, 2048]), 0, LARGEST, True)
    units = [_least_units(group, limits, limits.max_seqs) for group in GROUPS]
    units[0] += random.choice([0, 100])
    device, scheduler = SimulatedDevice(GROUPS, random), Scheduler(limits, Cache(GROUPS, units), None)
    requests = [random_request(random, number) for number in range(5)]
    requests += [Request(id=9, prompt=requests[0].prompt, images=requests[0].images, max_tokens=2)]
    replies = {request.id: [] for request in requests}
    for request in requests:
        scheduler.add(Sequence(request, bytes(16), None))
    for _ in range(20_000):
        event = random.random()
        if event < 0.2:
            for seq in scheduler.admission.running:
                if seq.phase is Phase.PREFILL:
                    seq.home.images_at_hand.add(random.randrange(len(seq.request.images)))
        elif event < 0.6 and device.queue:
            for _, output in scheduler.commit(device.run_one()):
                replies[output.id] += output.tokens
        elif batch := scheduler.schedule():
            device.launch(batch)
            seen += check(batch, limits)
        elif scheduler.is_idle:
            break
    assert replies == {request.id: continuation(request.prompt, request.max_tokens) for request in requests}
    stats = scheduler.stats(False)
    assert not any(stats.units_in_use.values())
    return seen + Counter(preemptions=stats.preemptions, riders=device.mixed_steps)


def check(batch, limits):
    seen, step = Counter(), batch.step
    if isinstance(step, Prefill):
        riders = limits.decode_tokens(step.riders.size) if step.riders else 0
        assert sum(len(chunk.tokens) for chunk in step.chunks) + riders <= limits.max_batched_tokens
        for chunk, entry in zip(step.chunks, batch.entries, strict=False):
            end, spans = chunk.start + len(chunk.tokens), entry.seq.request.images
            assert not any(span.start < end < span.end for span in spans)
            touched = [index for index, span in enumerate(spans) if span.start < end and chunk.start < span.end]
            assert [image.index for image in chunk.images] == touched
            assert entry.seq.home.images_at_hand.issuperset(touched)
            seen["starts within an image"] += any(span.start < chunk.start < span.end for span in spans)
            seen["computes past its tail"] += len(chunk.tokens) > entry.tokens
    return seen


def test_no_step_ends_within_an_image_and_every_request_ends():
    seen = sum(map(simulate, range(40)), Counter())
    assert seen.keys() == {"starts within an image", "computes past its tail", "preemptions", "riders"}, seen
