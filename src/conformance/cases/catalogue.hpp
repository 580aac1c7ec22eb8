// What the lists of cases are written with.
#pragma once

#include "conformance/case.hpp"
#include "conformance/random.hpp"

namespace regard::conformance {

inline constexpr std::array all_types{DType::bfloat16, DType::float16, DType::float32};
inline constexpr std::array fast_dims{64, 128, 256};

// Turns a plain case, whose type and sizes are set, into one of its kind.
using Shaper = std::function<void(Case&)>;

struct Sizes {
  int64_t sq, skv, dim;
};

class Catalogue {
 public:
  explicit Catalogue(uint64_t seed) : seed_(seed), random_(seed) {}

  // Names the family of the cases that follow.
  void family(const std::string& name);
  Random& random() { return random_; }
  // A length within one of 64, 128, 192 or 256.
  int64_t edge();

  void add(const std::string& name, DType type, Sizes sizes, const Shaper& shape);
  // Adds a case at these sizes in every type.
  void in_each_type(const std::string& name, Sizes sizes, const Shaper& shape);
  // Adds a case for each head dim that has tuned kernels, in alternating 16-bit types, and one in float32.
  // A length of 0 stands for one near a tile's edge.
  void in_each_dim(const std::string& name, const Shaper& shape, int64_t sq = 0, int64_t skv = 0);
  // Adds cases in every type: at the sizes `small`, and at each tuned head dim with lengths near tile edges.
  void everywhere(const std::string& name, Sizes small, const Shaper& shape);

  std::vector<Case> take() { return std::move(cases_); }

 private:
  uint64_t seed_;
  Random random_;
  std::string family_;
  std::vector<Case> cases_;
};

Pattern constant(float value);

// Makes the case packed, with a gap after each sequence and `tail` tokens past the last offset.
void pack(Case& spec, const std::vector<int64_t>& queries, const std::vector<int64_t>& keys, int64_t gap = 0,
          int64_t tail = 0);

// Appends one batch entry's ids: `count` runs of random lengths, and then perhaps padding.
void append_runs(std::vector<int64_t>& ids, int64_t length, int64_t count, Random& random);

// Gives each token one of a few ids in no order, and a position.
void scatter_segments(Tokens& tokens, int64_t count, Random& random);

// Makes the case one step of a serving engine, from each request's counts of queries and of keys, the new
// keys included. The last tokens belong to no request, as in a captured graph with room to spare.
void serve(Case& spec, const std::vector<int64_t>& queries, const std::vector<int64_t>& keys,
           int64_t page_size);

// Draws the shape and every option but those of caches, tangents, blocks, functions and 8 bits.
void draw_options(Case& spec, Random& random, bool may_have_pages = true);

void add_plain_cases(Catalogue& catalogue);
void add_option_cases(Catalogue& catalogue);
void add_hard_cases(Catalogue& catalogue);
void add_padding_cases(Catalogue& catalogue);
void add_decode_cases(Catalogue& catalogue);
void add_short_cases(Catalogue& catalogue);
void add_step_cases(Catalogue& catalogue);
void add_cache_cases(Catalogue& catalogue);
void add_tangent_cases(Catalogue& catalogue);
void add_block_cases(Catalogue& catalogue);
void add_function_cases(Catalogue& catalogue);
void add_eight_bit_cases(Catalogue& catalogue);
void add_sweep(Catalogue& catalogue);
void add_large_cases(Catalogue& catalogue);

}  // namespace regard::conformance
