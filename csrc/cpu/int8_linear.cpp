// A linear layer in 8-bit integers, for x86 with AVX2 or VNNI. The weights have one scale for each
// output, and the inputs have a scale and an offset for each row.
//
// AVX2 adds products of bytes in 16 bits, and saturates. So the weights are scaled until no such
// sum can overflow, whatever the input. Both instruction sets then give the same exact integers.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#include "cpu/parallel.h"
#include "cpu/vectors.h"
#include "export.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace sgg {

// sgg/ops/kernels/int8_linear.py mirrors these.
struct Int8PackProblem {
  const float* weight;      // (outputs, inputs)
  const float* centre;      // (inputs) is subtracted from a row, which is then multiplied by
  const float* gain;        // (inputs)
  int8_t* packed;           // (outputs / kPanel, inputs / kQuad, kPanel, kQuad)
  float* terms;             // (3, outputs): the scale, the sum of the integers, weight · centre
  int64_t inputs, outputs;  // multiples of kBlock and of kSlab
};

struct Int8LinearProblem {
  const float* rows;  // (count, inputs)
  const float* centre;
  const float* gain;
  const int8_t* packed;
  const float* terms;  // with the bias added to the last
  float* result;       // (count, outputs)
  int64_t count, inputs, outputs;
};

#ifdef __x86_64__
namespace {

constexpr int kQuad = 4;    // inputs whose bytes fill a 32-bit lane
constexpr int kBlock = 16;  // inputs whose products AVX2 adds in two 16-bit sums
constexpr int kPanel = 16, kSlab = 4 * kPanel;  // outputs
constexpr int64_t kRowsPerTask = 16;
// 255 × 128 fits 16 bits, and rounding adds at most 4 to the sum of 8 weights.
constexpr float kLargestSum = 124;

// Writes the nearest integers, which must be under 2^22, to the low bits of `values`.
template <class Vector>
void round_into_bits(Vector& values) {
  values += 0x1.8p23f;
}

// Packs the outputs from `first` on, one in each lane.
template <class Vector>
void pack(const Int8PackProblem& problem, int64_t first) {
  constexpr int kLanes = sizeof(Vector) / sizeof(float);
  using Integers = decltype(Vector{} < Vector{});
  const int64_t depth = problem.inputs;
  static thread_local std::vector<float> memory;
  float* columns = aligned_floats(memory, depth * kLanes);
  Vector largest = Vector{} + 1e-30f, at_centre{};
  for (int64_t start = 0; start < depth; start += kBlock) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const float* weights = problem.weight + (first + lane) * depth;
      prefetch(weights, start + 4 * kLine);
#pragma GCC unroll 16
      for (int k = 0; k < kBlock; ++k) columns[(start + k) * kLanes + lane] = weights[start + k];
    }
  }
  for (int64_t start = 0; start < depth; start += kBlock) {
    Vector sums[2][2] = {};  // by the 16-bit sum, and by the sign
#pragma GCC unroll 16
    for (int k = 0; k < kBlock; ++k) {
      Vector weights;
      load(weights, columns + (start + k) * kLanes);
      at_centre += weights * problem.centre[start + k];
      weights *= 1 / problem.gain[start + k];
      store(columns + (start + k) * kLanes, weights);
      sums[k / 2 % 2][0] += weights > 0 ? weights : Vector{};
      sums[k / 2 % 2][1] -= weights < 0 ? weights : Vector{};
    }
    for (const auto& pair : sums) {
      for (const Vector& sum : pair) largest = sum > largest ? sum : largest;
    }
  }

  const Vector factor = kLargestSum / largest;
  int8_t* panel = problem.packed + first / kPanel * kPanel * depth + first % kPanel * kQuad;
  Vector total{};
  for (int64_t start = 0; start < depth; start += kQuad) {
    Integers quads{};
#pragma GCC unroll 4
    for (int k = 0; k < kQuad; ++k) {
      Vector weights;
      load(weights, columns + (start + k) * kLanes);
      weights *= factor;
      round_into_bits(weights);
      total += weights - 0x1.8p23f;
      quads |= (Integers(weights) & 255) << 8 * k;
    }
    std::memcpy(panel + start * kPanel, &quads, sizeof quads);
  }
  store(problem.terms + first, largest / kLargestSum);
  store(problem.terms + problem.outputs + first, total);
  store(problem.terms + 2 * problem.outputs + first, at_centre);
}

// A row is about offset + step × its bytes.
struct Range {
  float offset, step;
};

__attribute__((target("avx2"))) Range quantise(const Int8LinearProblem& problem, const float* row,
                                               uint8_t* bytes) {
  const auto smoothed = [&](int64_t at) __attribute__((target("avx2"))) {
    const __m256 centred = _mm256_loadu_ps(row + at) - _mm256_loadu_ps(problem.centre + at);
    return centred * _mm256_loadu_ps(problem.gain + at);
  };
  __m256 lows = smoothed(0), highs = lows, zeros{};
  for (int64_t at = 0; at < problem.inputs; at += kBlock) {
    const __m256 first = smoothed(at), second = smoothed(at + 8);
    lows = _mm256_min_ps(lows, _mm256_min_ps(first, second));
    highs = _mm256_max_ps(highs, _mm256_max_ps(first, second));
    zeros += (first + second) * 0;  // NaN if any value is not finite
  }
  float low = lows[0], high = highs[0], zero = 0;
  for (int lane = 0; lane < 8; ++lane) {
    low = std::min(low, lows[lane]), high = std::max(high, highs[lane]), zero += zeros[lane];
  }
  const float step = std::max((high - low) / 255, 1e-30f), factor = 1 / step;
  for (int64_t at = 0; at < problem.inputs; at += 8) {
    const __m256i integers = _mm256_cvtps_epi32((smoothed(at) - low) * factor);
    const __m128i words =
        _mm_packs_epi32(_mm256_castsi256_si128(integers), _mm256_extracti128_si256(integers, 1));
    _mm_storeu_si64(bytes + at, _mm_packus_epi16(words, words));
  }
  return {low, step + zero};
}

// The quantised rows, and room for a few more, so that the last tile need not be a short one.
struct Rows {
  const uint8_t* bytes;
  const Range* ranges;
};

inline int32_t quad_at(const uint8_t* bytes) {
  int32_t quad;
  std::memcpy(&quad, bytes, sizeof quad);
  return quad;
}

// Turns the integer sums of one row, for the outputs from `output` on, into results.
template <class Vector, class Integers>
inline void finish(const Int8LinearProblem& problem, const Rows& rows, int64_t row, int64_t output,
                   const Integers& sums) {
  if (row >= problem.count) return;
  Vector scale, total, bias;
  load(scale, problem.terms + output);
  load(total, problem.terms + problem.outputs + output);
  load(bias, problem.terms + 2 * problem.outputs + output);
  const auto [offset, step] = rows.ranges[row];
  const Vector product = __builtin_convertvector(sums, Vector) * step + total * offset;
  store(problem.result + row * problem.outputs + output, Vector(product * scale + bias));
}

constexpr int kVnniRows = 6, kAvx2Rows = 4;

__attribute__((flatten, target("avx512f,avx512vnni"))) void multiply_vnni(
    const Int8LinearProblem& problem, const Rows& rows, int64_t output) {
  constexpr int kPanels = kSlab / kPanel;
  const int64_t depth = problem.inputs;
  const int8_t* slab = problem.packed + output * depth;
  for (int64_t row = 0; row < problem.count; row += kVnniRows) {
    const uint8_t* bytes = rows.bytes + row * depth;
    __v16si sums[kVnniRows * kPanels] = {};
    for (int64_t k = 0; k < depth; k += kQuad) {
      __m512i weights[kPanels];
#pragma GCC unroll 4
      for (int i = 0; i < kPanels; ++i) {
        weights[i] = _mm512_loadu_si512(slab + (i * depth + k) * kPanel);
      }
#pragma GCC unroll 24
      for (int i = 0; i < kVnniRows * kPanels; ++i) {
        const __m512i quad = _mm512_set1_epi32(quad_at(bytes + i / kPanels * depth + k));
        sums[i] = __v16si(_mm512_dpbusd_epi32(__m512i(sums[i]), quad, weights[i % kPanels]));
      }
    }
#pragma GCC unroll 24
    for (int i = 0; i < kVnniRows * kPanels; ++i) {
      finish<Lanes<16>::Vector>(problem, rows, row + i / kPanels, output + i % kPanels * kPanel,
                                sums[i]);
    }
  }
}

__attribute__((flatten, target("avx2"))) void multiply_avx2(const Int8LinearProblem& problem,
                                                            const Rows& rows, int64_t first) {
  const int64_t depth = problem.inputs;
  const __m256i ones = _mm256_set1_epi16(1);
  for (int64_t row = 0; row < problem.count; row += kAvx2Rows) {
    const uint8_t* bytes = rows.bytes + row * depth;
    for (int64_t output = first; output < first + kSlab; output += kPanel) {
      const auto* panel = reinterpret_cast<const __m256i*>(problem.packed + output * depth);
      __v8si sums[2 * kAvx2Rows] = {};
      for (int64_t start = 0; start < depth; start += kBlock) {
        __m256i words[2 * kAvx2Rows] = {};
#pragma GCC unroll 4
        for (int k = 0; k < kBlock; k += kQuad, panel += 2) {
          const __m256i weights[] = {_mm256_loadu_si256(panel), _mm256_loadu_si256(panel + 1)};
#pragma GCC unroll 16
          for (int i = 0; i < 2 * kAvx2Rows; ++i) {
            const __m256i quad = _mm256_set1_epi32(quad_at(bytes + i / 2 * depth + start + k));
            words[i] = _mm256_add_epi16(words[i], _mm256_maddubs_epi16(quad, weights[i % 2]));
            asm("" : "+x"(words[i]));  // or GCC reorders the sums, and runs out of registers
          }
        }
#pragma GCC unroll 16
        for (int i = 0; i < 2 * kAvx2Rows; ++i) {
          sums[i] += __v8si(_mm256_madd_epi16(words[i], ones));
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < 2 * kAvx2Rows; ++i) {
        finish<Lanes<8>::Vector>(problem, rows, row + i / 2, output + i % 2 * 8, sums[i]);
      }
    }
  }
}

}  // namespace

SGG_EXPORT const char* sgg_int8_pack(const Int8PackProblem* address, int threads) {
  return guarded([&] {
    parallel_for(address->outputs / kPanel, threads, [&](int64_t panel) {
      vectorised([&](auto lanes) {
        using Vector = typename decltype(lanes)::Vector;
        for (int at = 0; at < kPanel; at += sizeof(Vector) / sizeof(float)) {
          pack<Vector>(*address, panel * kPanel + at);
        }
      });
    });
  });
}

SGG_EXPORT const char* sgg_int8_linear(const Int8LinearProblem* address, int threads) {
  if (float_lanes() < 8) return "it needs AVX2";
  return guarded([&] {
    const Int8LinearProblem& problem = *address;
    const int64_t depth = problem.inputs;
    static thread_local std::vector<float> memory;
    const int64_t room = (problem.count + std::max(kVnniRows, kAvx2Rows)) * depth;
    auto* bytes = reinterpret_cast<uint8_t*>(aligned_floats(memory, room / sizeof(float)));
    std::vector<Range> ranges(problem.count);
    parallel_for(parts(problem.count, kRowsPerTask), threads, [&](int64_t task) {
      const int64_t end = std::min((task + 1) * kRowsPerTask, problem.count);
      for (int64_t row = task * kRowsPerTask; row < end; ++row) {
        ranges[row] = quantise(problem, problem.rows + row * depth, bytes + row * depth);
      }
    });
    const bool has_vnni = float_lanes() == 16 && __builtin_cpu_supports("avx512vnni");
    parallel_for(problem.outputs / kSlab, threads, [&](int64_t slab) {
      (has_vnni ? multiply_vnni : multiply_avx2)(problem, {bytes, ranges.data()}, slab * kSlab);
    });
  });
}
#endif

}  // namespace sgg
