// The work of one CUDA block in NMS. It also compiles for the CPU, where tests run it.
//
// A block takes a whole group, a tile of boxes at a time. That needs no table of all pairs, whose
// size would be quadratic, and no copy to the host.
#pragma once

#include "nms.h"

namespace sgg {

constexpr int kNmsThreads = 1024;
constexpr int kTileSize = 64;  // the bits of a uint64_t

// Lies in the block's shared memory.
struct Tile {
  Box boxes[kTileSize];
  bool alive[kTileSize];       // not suppressed by an earlier tile
  uint64_t rivals[kTileSize];  // the better boxes of this tile that would suppress it
  Box survivors[kTileSize];
  int survivor_count;
};

// Every thread of the block runs step(thread), and then waits for the others.
template <class Step>
SGG_SHARED void in_step(const Step& step) {
#ifdef __CUDA_ARCH__
  step(int(threadIdx.x));
  __syncthreads();
#else
  // Backwards, so that a step which relied on lower threads going first would fail the tests.
  for (int thread = kNmsThreads - 1; thread >= 0; --thread) step(thread);
#endif
}

// Decides the `size` boxes from `first` on, and lists at most `wanted` survivors in the tile.
SGG_SHARED void settle_tile(const NmsProblem& problem, int64_t first, int size, int64_t wanted,
                            Tile& tile) {
  in_step([&](int thread) {
    if (thread >= size) return;
    tile.boxes[thread] = problem.boxes[first + thread];
    tile.alive[thread] = problem.keep[first + thread];
  });
  in_step([&](int thread) {
    if (thread >= size) return;
    uint64_t rivals = 0;
    for (int better = 0; better < thread; ++better) {
      rivals |= uint64_t(problem.suppresses(tile.boxes[better], tile.boxes[thread])) << better;
    }
    tile.rivals[thread] = rivals;
  });
  in_step([&](int thread) {
    if (thread != 0) return;
    uint64_t kept = 0;
    int count = 0;
    for (int i = 0; i < size; ++i) {
      const bool survives = count < wanted && tile.alive[i] && (tile.rivals[i] & kept) == 0;
      problem.keep[first + i] = survives;
      if (!survives) continue;
      kept |= uint64_t(1) << i;
      tile.survivors[count++] = tile.boxes[i];
    }
    tile.survivor_count = count;
  });
}

// Tests the boxes from `first` to `end` against the tile's survivors.
SGG_SHARED void suppress_later(const NmsProblem& problem, int64_t first, int64_t end,
                               const Tile& tile) {
  in_step([&](int thread) {
    for (int64_t i = first + thread; i < end; i += kNmsThreads) {
      const Box box = problem.boxes[i];
      bool alive = problem.keep[i];
      for (int j = 0; alive && j < tile.survivor_count; ++j) {
        alive = !problem.suppresses(tile.survivors[j], box);
      }
      problem.keep[i] = alive;
    }
  });
}

// All loop bounds here are the same for every thread, so all of them reach every barrier.
SGG_SHARED void nms_block(const NmsProblem& problem, int block, int block_count, Tile& tile) {
  for (int64_t group = block; group < problem.group_count(); group += block_count) {
    const int64_t start = problem.group_start(group), end = problem.group_start(group + 1);
    in_step([&](int thread) {
      for (int64_t i = start + thread; i < end; i += kNmsThreads) problem.keep[i] = true;
    });
    int64_t first = start, wanted = problem.limit;
    while (first < end && wanted > 0) {
      const int size = end - first < kTileSize ? int(end - first) : kTileSize;
      settle_tile(problem, first, size, wanted, tile);
      first += size;
      wanted -= tile.survivor_count;
      suppress_later(problem, first, end, tile);
    }
    in_step([&](int thread) {
      for (int64_t i = first + thread; i < end; i += kNmsThreads) problem.keep[i] = false;
    });
  }
}

// The host does not know the number of groups, so it starts enough blocks to fill a GPU.
inline int nms_block_count(const NmsProblem& problem) {
  constexpr int kMaxBlocks = 512;
  return problem.count < kMaxBlocks ? int(problem.count) : kMaxBlocks;
}

}  // namespace sgg
