// Moves one chunk of a job's stream between a staging buffer and the engine's pages, and adds what it moved to the
// parts' checksums. shm/checksum.py defines the checksum; STEP, MULTIPLIER and WARP_BYTES come from the compiler's flags.

typedef unsigned long long u64;
typedef long long i64;

// A row of `Layout.runs`.
struct Run {
    i64 end, size, address, slot_stride, part_stride;
};

// One local part of one object, in the order of the stream. `sum` starts as the seed. A slot of -1 is left out.
struct Part {
    i64 slot;
    u64 seed, sum;
};

struct Chunk {
    char* staging;
    i64 start, size;  // in the stream
    Part* parts;
    const Run* runs;
    i64 run_count, part_bytes, local_parts, is_load, slots_per_object;
};

constexpr int LANES = 32;
constexpr int VECTOR_BYTES = 16;
constexpr int UNROLL = 4;

__device__ inline u64 mix(u64 word) {
    word = (word ^ (word >> 32)) * MULTIPLIER;
    word ^= word >> 32;
    word *= 2 * word + 1;
    return word ^ (word >> 32);
}

// Every byte is touched once, so the streaming hints leave the L2 cache to the model.
__device__ inline u64 move_vectors(ulonglong2* target, const ulonglong2* source, int count, u64 position, int lane) {
    u64 sum = 0;
    for (int first = lane; first < count; first += LANES * UNROLL) {
        ulonglong2 vectors[UNROLL];
#pragma unroll
        for (int step = 0; step < UNROLL; ++step) {
            const int index = first + step * LANES;
            if (index < count) vectors[step] = __ldcs(source + index);
        }
#pragma unroll
        for (int step = 0; step < UNROLL; ++step) {
            const int index = first + step * LANES;
            if (index < count) {
                __stcs(target + index, vectors[step]);
                const u64 here = position + (u64)(2 * index) * STEP;
                sum += mix(vectors[step].x ^ here) + mix(vectors[step].y ^ (here + STEP));
            }
        }
    }
    return sum;
}

__device__ inline const Run* run_at(const Chunk& chunk, i64 offset) {
    int low = 0, high = (int)chunk.run_count - 1;
    while (low < high) {
        const int middle = (low + high) / 2;
        if (chunk.runs[middle].end <= offset) low = middle + 1;
        else high = middle;
    }
    return chunk.runs + low;
}

// Each warp takes WARP_BYTES of the chunk, whichever parts and runs those belong to.
extern "C" __global__ void move_chunk(const Chunk chunk) {
    const int lane = threadIdx.x % LANES;
    i64 done = ((i64)blockIdx.x * blockDim.x + threadIdx.x) / LANES * WARP_BYTES;
    const i64 stop = min(done + WARP_BYTES, chunk.size);
    while (done < stop) {
        const i64 number = (chunk.start + done) / chunk.part_bytes;
        i64 offset = chunk.start + done - number * chunk.part_bytes;
        const i64 slot = chunk.parts[number].slot;
        if (slot < 0) {
            done += chunk.part_bytes - offset;
            continue;
        }
        const u64 seed = chunk.parts[number].seed;
        const int part = (int)number % (int)chunk.local_parts / (int)chunk.slots_per_object;
        u64 sum = 0;
        for (const Run* run = run_at(chunk, offset); done < stop && offset < chunk.part_bytes; ++run) {
            const i64 size = min(run->end - offset, stop - done);
            const i64 into_run = offset - (run->end - run->size);
            ulonglong2* engine =
                (ulonglong2*)(run->address + slot * run->slot_stride + part * run->part_stride + into_run);
            ulonglong2* staged = (ulonglong2*)(chunk.staging + done);
            sum += move_vectors(chunk.is_load ? engine : staged, chunk.is_load ? staged : engine,
                                (int)size / VECTOR_BYTES, seed + (u64)offset / 8 * STEP, lane);
            done += size;
            offset += size;
        }
        for (int distance = LANES / 2; distance > 0; distance /= 2) sum += __shfl_down_sync(0xffffffff, sum, distance);
        if (lane == 0) atomicAdd(&chunk.parts[number].sum, sum);
    }
}
