"""Gated DeltaNet's outputs and states against a token-by-token float64 recurrence, in pools poisoned with NaN."""

import itertools
from dataclasses import replace

import pytest
import torch

from inferd_kernels.gdn import GatedDeltaNet, GdnSequence, GdnShape
from tests.support.kernels import gdn

ODD = GdnShape(key_heads=1, value_heads=2, key_dim=12, value_dim=20, conv_width=4)
SLOTS, LAYERS, MAX_QUERY = 96, 2, 4
# name: (shape, dtype, device)
KINDS = {
    "plain": (gdn.TINY, torch.float32, "cpu"),
    "interpreted": (ODD, torch.float32, "cpu"),
    "tiny-fp32": (ODD, torch.float32, "cuda"),
    "tiny-bf16": (gdn.TINY, torch.bfloat16, "cuda"),
    "wide-fp32": (GdnShape(2, 4, 128, 128, 4), torch.float32, "cuda"),
    "real-bf16": (gdn.REAL, torch.bfloat16, "cuda"),
}
# Relative error of a head. bf16 rounds each operand by up to 2**-9, about six times on the way to an output.
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 1.2e-2}
GPU = [pytest.param(name, marks=pytest.mark.gpu) for name, kind in KINDS.items() if kind[2] == "cuda"]
INTERPRETED = pytest.param("interpreted", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="runs compiled"))
FAST = ["plain", *GPU]
ALL = [INTERPRETED, *FAST]


class Layer:
    """The last layer of a model, and one text whose prefixes all sequences share."""

    def __init__(self, kind, tokens, max_query=MAX_QUERY, **options):
        torch.manual_seed(0)
        self.shape, self.dtype, self.device = KINDS[kind]
        self.weights = replace(gdn.random_weights(self.shape, self.dtype, self.device), **options)
        self.text = gdn.random_projection(self.shape, tokens, self.dtype, self.device)
        self.outputs, self.states = gdn.recurrence(self.shape, self.weights, self.text, range(min(tokens, 200) + 1))
        self.conv, self.recurrent = gdn.poisoned_pools(self.shape, LAYERS, SLOTS, self.dtype, self.device)
        self.gdn = GatedDeltaNet(self.shape, self.conv, self.recurrent, 80, max_query, interpret=kind == "interpreted")

    def indices(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def put(self, slot, position):
        self.conv[-1, slot], self.recurrent[-1, slot] = self.states[position]

    def forward(self, step, projection, every_layer=False):
        out = projection.new_full((len(projection), self.shape.value_channels), torch.nan)
        if every_layer:  # as commit expects
            step.forward(0, *gdn.split_projection(self.shape, projection * torch.nan), self.weights, out)
        step.forward(LAYERS - 1, *gdn.split_projection(self.shape, projection), self.weights, out)
        return out

    def prefill(self, *sequences):
        projection = torch.cat([self.text[s.start : s.start + s.length] for s in sequences])
        return self.forward(self.gdn.prefill(sequences), projection).split([s.length for s in sequences])

    def check_output(self, out, start):
        assert gdn.relative_error(out, self.outputs[start : start + len(out)]) < TOLERANCES[self.dtype]

    def check_slots(self, positions, tolerance=None):
        """The named slots hold those positions' states, and all others are still poisoned."""
        for slot, position in positions.items():
            conv, recurrent = self.states[position]
            assert torch.equal(self.conv[-1, slot].double(), conv), (slot, position)
            errors = (self.recurrent[-1, slot] - recurrent).norm(dim=(1, 2)) / recurrent.norm(dim=(1, 2))
            assert errors.max() < (tolerance or TOLERANCES[self.dtype]), (slot, position)
        free = [slot for slot in range(1, SLOTS) if slot not in positions]
        for pool in (self.conv, self.recurrent):
            assert pool[-1].flatten(1).isnan().all(1)[free].all()
            assert pool[:-1].isnan().all()


@pytest.mark.parametrize("kind", ALL)
def test_prefill_of_unaligned_sequences_with_snapshots(kind):
    layer = Layer(kind, 140)
    layer.put(2, 63), layer.put(3, 64)
    sequences = [
        GdnSequence(0, 2, 0, 1),
        GdnSequence(63, 70, 2, 2, {128: 5, 64: 4}),
        GdnSequence(64, 64, 3, 6, {128: 7}),
        GdnSequence(64, 1, 3, 8),
    ]
    for sequence, out in zip(sequences, layer.prefill(*sequences), strict=True):
        layer.check_output(out, sequence.start)
    layer.check_slots({1: 2, 2: 133, 3: 64, 4: 64, 5: 128, 6: 128, 7: 128, 8: 65})


@pytest.mark.parametrize("kind", FAST)
def test_prefill_in_random_pieces(kind):
    layer = Layer(kind, 200)
    for _ in range(4):
        cuts = [0, *sorted((1 + torch.randperm(199)[:8]).tolist()), 200]
        for start, end in itertools.pairwise(cuts):
            snapshots = {edge: 1 + edge // 64 for edge in (64, 128, 192) if start < edge <= end}
            layer.check_output(*layer.prefill(GdnSequence(start, end - start, int(start > 0), 1, snapshots)), start)
        layer.check_slots({1: 200, 2: 64, 3: 128, 4: 192})


@pytest.mark.parametrize("kind", ALL)
def test_a_restored_prefill_is_bit_identical_to_a_cold_one(kind):
    tokens, cut = (1500, 1024) if KINDS[kind][2] == "cuda" else (100, 64)
    layer = Layer(kind, tokens)
    (cold,) = layer.prefill(GdnSequence(0, tokens, 0, 1, {cut: 2}))
    layer.check_output(cold, 0)
    head, tail = layer.prefill(GdnSequence(0, cut, 0, 3), GdnSequence(cut, tokens - cut, 2, 4))
    assert torch.equal(torch.cat([head, tail]), cold)
    for pool in (layer.conv, layer.recurrent):
        assert torch.equal(pool[-1, [1, 2]], pool[-1, [4, 3]])


@pytest.mark.parametrize("kind", [INTERPRETED, *GPU])
def test_a_padded_prefill_replays_with_the_bits_of_an_ordinary_one(kind):
    layer = Layer(kind, 200)
    step, projection = layer.gdn.padded_prefill(128), layer.text[:128].clone()
    out = layer.forward(step, projection)
    assert not out.any()
    layer.check_slots({})
    if layer.device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = layer.forward(step, projection)
    cases = [(64, 5, [])] if kind == "interpreted" else [(63, 128, [64, 128]), (64, 128, [128, 192]), (64, 5, [])]
    for start, length, edges in cases:
        layer.put(1, start)
        (expected,) = layer.prefill(GdnSequence(start, length, 1, 2, dict(zip(edges, (3, 4), strict=False))))
        step.assign(GdnSequence(start, length, 1, 5, dict(zip(edges, (6, 7), strict=False))))
        projection[:length] = layer.text[start : start + length]
        projection[length:, : layer.shape.channels] = torch.nan
        if layer.device == "cuda":
            graph.replay()
        else:
            out = layer.forward(step, projection)
        assert torch.equal(out[:length], expected)
        assert not out[length:].any()
        for pool in (layer.conv, layer.recurrent):
            torch.testing.assert_close(pool[:, 5:8], pool[:, 2:5], rtol=0, atol=0, equal_nan=True)
    with pytest.raises(ValueError, match="does not fit"):
        step.assign(GdnSequence(0, 129, 0, 1))


@pytest.mark.parametrize("kind", FAST)
def test_a_repeated_token_is_solved_stably(kind):
    """Identical keys written at full strength are the worst case for a chunk's triangular system."""
    layer = Layer(kind, 128)
    layer.text[:] = layer.text[0].clone()
    gdn.split_projection(layer.shape, layer.text)[2].fill_(8)
    layer.outputs, layer.states = gdn.recurrence(layer.shape, layer.weights, layer.text, [128])
    layer.check_output(*layer.prefill(GdnSequence(0, 128, 0, 1)), 0)
    layer.check_slots({1: 128})


def check_decode(layer, query_len, cases):
    """Each case is (start, accepted, wants a snapshot). A padding row ends the batch."""
    slots = [*range(1, len(cases) + 1), 0]
    snapshot_slots, drafts, expected = [], [], {}
    for slot, (start, accepted, wanted) in enumerate(cases, 1):
        layer.put(slot, start)
        expected[slot] = start + accepted
        snapshot_slots.append((len(cases) + slot) * wanted)
        if wanted and start // 64 != (start + accepted) // 64:
            expected[len(cases) + slot] = (start + accepted) // 64 * 64
        drafts += [layer.text[start : start + accepted], -layer.text[: query_len - accepted]]
    starts, counts, _ = zip(*cases, (0, 1, False), strict=True)
    step = layer.gdn.decode(layer.indices(slots), layer.indices(starts), query_len, layer.indices([*snapshot_slots, 0]))
    out = layer.forward(step, torch.cat([*drafts, layer.text[:query_len]]), query_len > 1).unflatten(0, (-1, query_len))
    if query_len > 1:
        layer.check_slots({slot: case[0] for slot, case in enumerate(cases, 1)}, tolerance=1e-7)
    step.commit(layer.indices(counts))
    for row, (start, accepted, _) in enumerate(cases):
        layer.check_output(out[row, :accepted], start)
    # Only outputs are ever rounded to the model's dtype in decode, so states are held to float32's tolerance.
    layer.check_slots(expected, tolerance=TOLERANCES[torch.float32])


@pytest.mark.parametrize("kind", ALL)
def test_decode_step(kind):
    check_decode(Layer(kind, 70), 1, [(1, 1, True), (63, 1, True), (63, 1, False), (64, 1, True)])


@pytest.mark.parametrize("kind", ALL)
def test_a_sigmoid_gate_in_decode_and_prefill(kind):
    layer = Layer(kind, 8, sigmoid_gate=True)
    check_decode(layer, 1, [(3, 1, False)])
    layer.check_output(layer.prefill(GdnSequence(0, 8, 0, 1))[0], 0)


@pytest.mark.parametrize("kind", ALL)
def test_commit_keeps_only_the_accepted_drafts(kind):
    check_decode(Layer(kind, 70), 3, [(62, 1, True), (62, 3, True), (63, 2, False)])


@pytest.mark.parametrize("query_len", [2, 5])
@pytest.mark.parametrize("kind", FAST)
def test_every_accepted_count_at_every_offset_around_an_edge(kind, query_len):
    cases = [(start, count, True) for start in range(63 - query_len, 66) for count in range(1, query_len + 1)]
    check_decode(Layer(kind, 75, max_query=5), query_len, cases)


@pytest.mark.parametrize("query_len", [1, 4])
@pytest.mark.parametrize("kind", GPU)
def test_graph_replays_follow_their_inputs(kind, query_len):
    layer = Layer(kind, 200)
    count = 40
    slots, starts, snapshot_slots, accepted = (layer.indices([0] * count) for _ in range(4))
    projection = layer.text[: count * query_len].clone()

    def run():
        step = layer.gdn.decode(slots, starts, query_len, snapshot_slots)
        out = layer.forward(step, projection, every_layer=True)
        step.commit(accepted)
        return out

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run()
    slots += torch.arange(1, count + 1, device="cuda")
    snapshot_slots += slots + count
    starts += slots + 23
    for slot, start in enumerate(starts.tolist(), 1):
        layer.put(slot, start)
    for _ in range(64 // query_len):
        positions = (starts[:, None] + torch.arange(query_len, device="cuda")).flatten()
        projection.copy_(layer.text[positions])
        accepted.random_(1, query_len + 1)
        graph.replay()
        assert gdn.relative_error(out, layer.outputs[positions]) < TOLERANCES[layer.dtype]
        starts += accepted
    ends = dict(enumerate(starts.tolist(), 1))
    layer.check_slots(ends | {slot + count: 64 for slot, end in ends.items() if end >= 64}, TOLERANCES[torch.float32])


@pytest.mark.gpu
def test_scratch_bytes_bounds_the_memory_used():
    layer = Layer("real-bf16", 200)
    projection = layer.text.repeat(10, 1)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    layer.gdn = GatedDeltaNet(layer.shape, layer.conv, layer.recurrent, 8, 4)
    out = layer.forward(layer.gdn.prefill([GdnSequence(0, 25, 0, slot) for slot in range(1, 81)]), projection)
    used = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    assert used <= out.nbytes + GatedDeltaNet.scratch_bytes(layer.shape, LAYERS, 2000, 8, 4, layer.dtype)


@pytest.mark.parametrize(
    ("sequences", "message"),
    [
        ([GdnSequence(0, 0, 0, 1)], "no tokens"),
        ([GdnSequence(0, 100, 0, 1, {70: 2})], "not at a chunk's edge"),
        ([GdnSequence(64, 10, 1, 1, {64: 2})], "not at a chunk's edge"),
        ([GdnSequence(0, 10, 0, SLOTS)], "outside the pool"),
        ([GdnSequence(0, 10, 0, 1), GdnSequence(0, 64, 0, 2, {64: 1})], "written twice"),
        ([GdnSequence(0, 64, 0, 1, {64: 2}), GdnSequence(64, 1, 2, 3)], "both a source and written"),
    ],
)
def test_an_impossible_prefill_is_refused(sequences, message):
    with pytest.raises(ValueError, match=message):
        Layer("plain", 1).gdn.prefill(sequences)


def test_more_drafts_than_the_log_holds_are_refused():
    layer = Layer("plain", 1)
    with pytest.raises(ValueError, match="exceed the limits"):
        layer.gdn.decode(layer.indices([1]), layer.indices([1]), MAX_QUERY + 1, layer.indices([0]))
