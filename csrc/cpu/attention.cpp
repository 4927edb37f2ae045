// Multi-head attention among one sequence of tokens, in float32. Each lane of a vector serves one
// query, so the softmax needs no sum across lanes, and keys and values need no transposition.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "cpu/parallel.h"
#include "cpu/vectors.h"
#include "export.h"

namespace sgg {

// sgg/ops/kernels/attention.py mirrors this.
struct AttentionProblem {
  const float *queries, *keys, *values;  // (tokens, heads, depth)
  const float* bias;                     // (tokens) finite, and added to each key's logits
  float* result;                         // (tokens, heads, depth)
  int64_t tokens, heads, depth;          // the last is a multiple of 8
};

namespace {

constexpr int kCount = 3;            // vectors of queries in a tile
constexpr int64_t kKeysAtOnce = 64;  // their weights stay in the first-level cache
constexpr float kLog2e = 1.442695041f;

// The keys or channels in a tile. AVX-512 has twice the registers.
template <class Vector>
constexpr int kRows = sizeof(Vector) == 64 ? 8 : 4;

template <class Vector>
using Tile = Vector[kRows<Vector> * kCount];

// Adds the product of (kRows, depth) numbers, with the given strides, and (depth, kCount) vectors.
template <class Vector>
void accumulate(Tile<Vector>& sums, const float* left, int64_t row_stride, int64_t stride,
                const float* right, int64_t depth) {
  constexpr int kLanes = sizeof(Vector) / sizeof(float);
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k) {
    Vector columns[kCount];
#pragma GCC unroll 3
    for (int i = 0; i < kCount; ++i) load(columns[i], right + (k * kCount + i) * kLanes);
#pragma GCC unroll 24
    for (int i = 0; i < kRows<Vector> * kCount; ++i) {
      sums[i] += columns[i % kCount] * left[i / kCount * row_stride + k * stride];
    }
  }
}

// Replaces x <= 0 with 2^x, to 2e-7. The floor keeps out denormal numbers, which are slow.
template <class Vector>
void raise_two(Vector& x) {
  using Integers = decltype(Vector{} < Vector{});
  x = x < -60 ? Vector{} - 60 : x;
  const Vector shifted = x + 0x1.8p23f;  // its low bits are the nearest integer
  const Vector rest = x - (shifted - 0x1.8p23f);
  Vector power = rest * 1.5403530e-4f + 1.3333558e-3f;  // Taylor's series
  for (float term : {9.6181291e-3f, 5.5504109e-2f, 0.24022651f, 0.69314718f, 1.0f}) {
    power = power * rest + term;
  }
  x = power * Vector(((Integers(shifted) + 127) & 255) << 23);
}

// Serves one head, for the queries from `first` to `end`.
template <class Vector>
void attend(const AttentionProblem& problem, int64_t head, int64_t first, int64_t end) {
  constexpr int kLanes = sizeof(Vector) / sizeof(float), kWidth = kCount * kLanes;
  const int64_t tokens = problem.tokens, depth = problem.depth, pitch = problem.heads * depth;
  const int64_t padded = parts(tokens, kLine) * kLine;
  static thread_local std::vector<float> memory;
  float* keys = aligned_floats(memory, padded * (2 * depth + kWidth) + 2 * depth * kWidth);
  float *values = keys + padded * depth, *weights = values + padded * depth;
  float *queries = weights + padded * kWidth, *results = queries + depth * kWidth;
  // Side by side, as rows that lie a whole token apart would share a few sets of the cache. The
  // last key is repeated to fill a tile.
  for (int64_t key = 0; key < padded; ++key) {
    const int64_t from = std::min(key, tokens - 1) * pitch + head * depth;
    std::copy_n(problem.keys + from, depth, keys + key * depth);
    std::copy_n(problem.values + from, depth, values + key * depth);
  }

  const float scale = kLog2e / std::sqrt(float(depth));
  for (int64_t start = first; start < end; start += kWidth) {
    for (int lane = 0; lane < kWidth; ++lane) {
      const float* query = problem.queries + std::min(start + lane, end - 1) * pitch + head * depth;
      for (int64_t k = 0; k < depth; ++k) queries[k * kWidth + lane] = scale * query[k];
    }

    Vector largest[kCount], totals[kCount] = {};
    for (Vector& each : largest) each = Vector{} - INFINITY;
    for (int64_t key = 0; key < tokens; key += kRows<Vector>) {
      Tile<Vector> sums = {};
      accumulate<Vector>(sums, keys + key * depth, depth, 1, queries, depth);
#pragma GCC unroll 24
      for (int i = 0; i < kRows<Vector> * kCount; ++i) {
        const float bias = kLog2e * problem.bias[std::min(key + i / kCount, tokens - 1)];
        const Vector logits = sums[i] + bias;
        largest[i % kCount] = logits > largest[i % kCount] ? logits : largest[i % kCount];
        store(weights + key * kWidth + i * kLanes, logits);
      }
    }

    std::fill_n(results, depth * kWidth, 0.0f);
    for (int64_t key = 0; key < tokens; key += kKeysAtOnce) {
      const int64_t count = std::min(kKeysAtOnce, tokens - key);
      float* block = weights + key * kWidth;
      for (float* row = block; row < block + count * kWidth; row += kWidth) {
#pragma GCC unroll 3
        for (int i = 0; i < kCount; ++i) {
          Vector weight;
          load(weight, row + i * kLanes);
          weight -= largest[i];
          raise_two(weight);
          totals[i] += weight;
          store(row + i * kLanes, weight);
        }
      }
      for (int64_t channel = 0; channel < depth; channel += kRows<Vector>) {
        Tile<Vector> sums;
        float* tile = results + channel * kWidth;
#pragma GCC unroll 24
        for (int i = 0; i < kRows<Vector> * kCount; ++i) load(sums[i], tile + i * kLanes);
        accumulate<Vector>(sums, values + key * depth + channel, 1, depth, block, count);
#pragma GCC unroll 24
        for (int i = 0; i < kRows<Vector> * kCount; ++i) store(tile + i * kLanes, sums[i]);
      }
    }

    float shares[kWidth];
    for (int i = 0; i < kCount; ++i) store(shares + i * kLanes, Vector(1 / totals[i]));
    for (int lane = 0; lane < std::min<int64_t>(kWidth, end - start); ++lane) {
      float* result = problem.result + (start + lane) * pitch + head * depth;
      for (int64_t k = 0; k < depth; ++k) result[k] = shares[lane] * results[k * kWidth + lane];
    }
  }
}

}  // namespace

SGG_EXPORT const char* sgg_attention(const AttentionProblem* address, int threads) {
  return guarded([&] {
    const AttentionProblem& problem = *address;
    if (problem.tokens == 0) return;
    const int64_t share = parts(problem.tokens, parts(2 * threads, problem.heads));
    const int64_t size = parts(share, kCount * kLine) * kCount * kLine;
    const int64_t shares = parts(problem.tokens, size);
    parallel_for(problem.heads * shares, threads, [&](int64_t index) {
      const int64_t first = index % shares * size, end = std::min(first + size, problem.tokens);
      vectorised([&](auto lanes) {
        attend<typename decltype(lanes)::Vector>(problem, index / shares, first, end);
      });
    });
  });
}

}  // namespace sgg
