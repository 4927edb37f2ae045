// Ranking predicted triplets and matching them to the truth, for many images in one call.
// sgg/evaluation/reference_kernels.py defines each result.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numeric>
#include <tuple>
#include <vector>

#include "box.h"
#include "export.h"

namespace sgg {

struct Pair {
  int64_t subject, object;
};

// Mirrored by _Graphs in sgg/native/triplets.py.
struct Graphs {
  int64_t images;
  const int64_t* object_starts;
  const int64_t* relation_starts;
  const Box* boxes;
  const int64_t* labels;
  const Pair* pairs;
  const int64_t* predicates;
};

enum class Assignment : int32_t { kEvery, kBestFree, kBest };

namespace {

constexpr int64_t kMissed = std::numeric_limits<int64_t>::max();

// A side is x2 - x1 + pad. Boxes that share nothing give 0, and so does an area that overflows.
float padded_iou(const Box& a, const Box& b, float pad) {
  const float width = larger(0, smaller(a.x2, b.x2) - larger(a.x1, b.x1) + pad);
  const float height = larger(0, smaller(a.y2, b.y2) - larger(a.y1, b.y1) + pad);
  const float common = width * height;
  const auto size = [pad](const Box& box) {
    return (box.x2 - box.x1 + pad) * (box.y2 - box.y1 + pad);
  };
  // Dividing first leaves no branch to mispredict.
  const float ratio = common / (size(a) + size(b) - common);
  return ((common > 0) & (ratio > 0)) ? ratio : 0;
}

// Counts how often each key of two numbers has been seen. Its memory serves image after image.
class Counter {
 public:
  void reset(int64_t keys) {
    for (bits_ = 4; (int64_t{1} << bits_) < 2 * keys;) ++bits_;
    slots_.assign(size_t{1} << bits_, Slot{});
  }

  // The key's slot, which no other key has.
  int64_t slot(int64_t first, int64_t second) {
    constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
    size_t at = (((uint64_t(first) << 32) + uint64_t(second)) * kGoldenRatio) >> (64 - bits_);
    while (slots_[at].count && (slots_[at].first != first || slots_[at].second != second)) {
      at = (at + 1) & (slots_.size() - 1);
    }
    slots_[at].first = first;
    slots_[at].second = second;
    return int64_t(at);
  }

  // Counts the key of this slot, and returns how often it was counted before.
  int64_t add(int64_t slot) { return slots_[slot].count++; }

 private:
  struct Slot {
    int64_t first, second, count;
  };

  std::vector<Slot> slots_;
  int bits_ = 0;
};

// Sorts rows by falling score. Comparing scores in no order would mispredict every other branch,
// so this goes by their bytes, which order floats that are not negative as they do integers.
class ScoreSorter {
 public:
  void sort(const float* scores, int64_t first, int64_t last, int64_t* order) {
    entries_.resize(last - first);
    spare_.resize(last - first);
    for (int64_t row = first; row < last; ++row) {
      uint32_t bits;
      std::memcpy(&bits, scores + row, sizeof bits);
      entries_[row - first] = {~bits & 0x7FFFFFFF, row};  // without the sign, for -0
    }
    for (int shift = 0; shift < 32; shift += 8) {
      size_t starts[257] = {};
      for (const Entry& entry : entries_) ++starts[(entry.key >> shift & 255) + 1];
      std::partial_sum(starts, starts + 257, starts);
      for (const Entry& entry : entries_) spare_[starts[entry.key >> shift & 255]++] = entry;
      entries_.swap(spare_);
    }
    for (int64_t i = first; i < last; ++i) order[i] = entries_[i - first].row;
  }

 private:
  struct Entry {
    uint32_t key;
    int64_t row;
  };

  std::vector<Entry> entries_, spare_;
};

struct Triplet {
  int64_t subject_label, object_label, predicate;
  const Box *subject, *object;

  Triplet(const Graphs& graphs, int64_t row)
      : subject_label(graphs.labels[graphs.pairs[row].subject]),
        object_label(graphs.labels[graphs.pairs[row].object]),
        predicate(graphs.predicates[row]),
        subject(graphs.boxes + graphs.pairs[row].subject),
        object(graphs.boxes + graphs.pairs[row].object) {}

  bool same_names(const Triplet& other) const {
    // One test of all three, which nearly always fails, is easier to predict than three tests.
    return !((subject_label ^ other.subject_label) | (object_label ^ other.object_label) |
             (predicate ^ other.predicate));
  }

  Box phrase() const {
    return {smaller(subject->x1, object->x1), smaller(subject->y1, object->y1),
            larger(subject->x2, object->x2), larger(subject->y2, object->y2)};
  }

  float overlap(const Triplet& other, bool phrases) const {
    if (phrases) return padded_iou(phrase(), other.phrase(), 1);
    return smaller(padded_iou(*subject, *other.subject, 1), padded_iou(*object, *other.object, 1));
  }
};

struct Matcher {
  float threshold;
  Assignment assignment;
  bool phrases;

  // Writes `place` into `places` for the true relations that `guess` is the first to take.
  void take(const Triplet& guess, int64_t place, const std::vector<Triplet>& truth,
            int64_t* places) const {
    int64_t* best = nullptr;
    float best_overlap = -1;
    for (size_t i = 0; i < truth.size(); ++i) {
      if (!guess.same_names(truth[i])) continue;
      if (places[i] != kMissed && assignment != Assignment::kBest) continue;
      const float overlap = guess.overlap(truth[i], phrases);
      if (!(overlap >= threshold)) continue;
      if (assignment == Assignment::kEvery) {
        places[i] = place;
      } else if (overlap > best_overlap) {
        best = places + i;
        best_overlap = overlap;
      }
    }
    if (best && *best == kMissed) *best = place;
  }
};

}  // namespace

// No score may be NaN or negative.
SGG_EXPORT const char* sgg_rank_triplets(const Graphs* graphs, const float* triplet_scores,
                                         const float* relation_scores, int64_t* order,
                                         int64_t* choices) {
  const auto tie_break = [=](int64_t row) {
    const Pair& pair = graphs->pairs[row];
    const int64_t predicate = graphs->predicates[row];
    return std::tuple(pair.subject, pair.object, -relation_scores[row], predicate, row);
  };
  const auto wins_tie = [=](int64_t a, int64_t b) { return tie_break(a) < tie_break(b); };
  return guarded([&] {
    ScoreSorter sorter;
    Counter pairs, triplets;
    for (int64_t image = 0; image < graphs->images; ++image) {
      const int64_t first = graphs->relation_starts[image];
      const int64_t last = graphs->relation_starts[image + 1];
      sorter.sort(triplet_scores, first, last, order);
      for (int64_t start = first, end = first; start < last; start = end) {
        const float score = triplet_scores[order[end++]];
        while (end < last && triplet_scores[order[end]] == score) ++end;
        if (end - start > 1) std::sort(order + start, order + end, wins_tie);
      }
      pairs.reset(last - first);
      triplets.reset(last - first);
      for (int64_t i = first; i < last; ++i) {
        const Pair& ends = graphs->pairs[order[i]];
        const int64_t pair = pairs.slot(ends.subject, ends.object);
        const bool repeated = triplets.add(triplets.slot(pair, graphs->predicates[order[i]]));
        choices[i] = repeated ? -1 : pairs.add(pair);
      }
    }
  });
}

SGG_EXPORT const char* sgg_match_triplets(const Graphs* truth, const Graphs* predicted,
                                          const int64_t* rows, const int64_t* starts,
                                          float threshold, Assignment assignment, bool phrases,
                                          int64_t* places) {
  const Matcher matcher{threshold, assignment, phrases};
  return guarded([&] {
    std::vector<Triplet> relations;
    for (int64_t image = 0; image < truth->images; ++image) {
      const int64_t first = truth->relation_starts[image];
      relations.clear();
      for (int64_t row = first; row < truth->relation_starts[image + 1]; ++row) {
        relations.emplace_back(*truth, row);
        places[row] = kMissed;
      }
      for (int64_t i = starts[image]; i < starts[image + 1]; ++i) {
        matcher.take(Triplet(*predicted, rows[i]), i - starts[image], relations, places + first);
      }
    }
  });
}

// Counts every couple, and writes those that there is room for.
SGG_EXPORT const char* sgg_overlapping_objects(const Graphs* truth, const Graphs* predicted,
                                               float threshold, float pad, int64_t room,
                                               int64_t (*couples)[2], int64_t* count) {
  return guarded([&] {
    std::vector<float> overlaps;
    int64_t found = 0;
    for (int64_t image = 0; image < truth->images; ++image) {
      const int64_t first = truth->object_starts[image];
      const int64_t size = truth->object_starts[image + 1] - first;
      const int64_t* own = predicted->object_starts + image;
      overlaps.resize(size);
      for (int64_t row = own[0]; row < own[1]; ++row) {
        // A loop of its own, which the compiler can vectorise.
        const Box box = predicted->boxes[row];
        for (int64_t j = 0; j < size; ++j) {
          overlaps[j] = padded_iou(box, truth->boxes[first + j], pad);
        }
        for (int64_t j = 0; j < size; ++j) {
          if (!(overlaps[j] >= threshold)) continue;
          if (found < room) couples[found][0] = row, couples[found][1] = first + j;
          ++found;
        }
      }
    }
    *count = found;
  });
}

}  // namespace sgg
