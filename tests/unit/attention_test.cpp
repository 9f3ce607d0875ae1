#include "ops/attention.h"

#include <cmath>

#include "base/error.h"
#include "checks.h"
#include "inputs.h"

namespace gloam::test {
namespace {

constexpr int64_t kSlots = 12;

// A score's gradient is a difference of two sums of order 1, so it keeps their error even where they cancel to 0, as
// they do for a query with one key.
constexpr Tolerance kFloat32Gradients{.relative = 0x1p-16, .of_rms = 0x1p-15, .absolute = 0x1p-17};

// The kernels take one of those sums over the saved output, which bfloat16 has rounded by about 2^-9, times its
// gradient, which reaches 4. A query's gradient multiplies that error by a weighted mean of keys, which is about as
// large as the output. A key's gradient sums such errors over many queries, as it sums its own terms.
Tolerance bfloat16_gradients(const Tensor& output) {
  const double largest = output.numel() == 0 ? 0 : output.abs().max().item<double>();
  return {.relative = 0x1p-7, .of_rms = 0x1p-8, .absolute = 0x1p-7 * largest * largest};
}

struct Case {
  Operation attend;
  Tensors inputs;

  void expect_matches_reference() const {
    const bool rounds = inputs.front().scalar_type() == at::kBFloat16;
    test::expect_matches_reference(attend, inputs,
                                   rounds ? bfloat16_gradients(attend(kFloat32Kernels, inputs)) : kFloat32Gradients);
  }
};

double scale_for(int64_t width) { return 1 / std::sqrt(static_cast<double>(width)); }

struct SparseShape {
  int64_t heads;
  int64_t latent;
  int64_t rope_width;
};

Case sparse_case(SparseShape shape, const Packing& packing, const Tensor& selection, at::ScalarType type) {
  const int64_t width = shape.latent + shape.rope_width;
  return {[=](const ops::Backend& backend, const Tensors& in) {
            return ops::sparse_attention(backend, in[0], in[1], in[2], {packing.runs, selection}, scale_for(width));
          },
          {noise({packing.queries(), shape.heads, shape.latent}, type),
           noise({packing.queries(), shape.heads, shape.rope_width}, type), noise({packing.keys(), width}, type)}};
}

struct FlashShape {
  int64_t heads;
  int64_t key_heads;
  int64_t key_width;
  int64_t value_width;
};

Case flash_case(FlashShape shape, const Packing& packing, const Tensor& selection, at::ScalarType type) {
  return {[=](const ops::Backend& backend, const Tensors& in) {
            return ops::flash_attention(backend, in[0], in[1], in[2], {packing.runs, selection},
                                        scale_for(shape.key_width));
          },
          {noise({packing.queries(), shape.heads, shape.key_width}, type),
           noise({packing.keys(), shape.key_heads, shape.key_width}, type),
           noise({packing.keys(), shape.key_heads, shape.value_width}, type)}};
}

using MakeCase = std::function<Case(const Packing&, const Tensor& selection)>;

void expect_zeros_for_a_query_with_no_key(const MakeCase& make_case) {
  constexpr int64_t kRow = 7;
  const Packing packing = whole_samples({20});
  const Tensor selection = random_selection(packing, kSlots);
  selection[kRow].fill_(-1);
  const Case attention = make_case(packing, selection);
  const Tensors results = output_and_gradients(kFloat32Kernels, attention.attend, attention.inputs);
  EXPECT_FALSE(results[0][kRow].any().item<bool>());
  EXPECT_FALSE(results[1][kRow].any().item<bool>());
  attention.expect_matches_reference();
}

// Only odd positions are selected. The even ones, key 0 among them, change nothing by becoming NaN.
void expect_unselected_keys_ignored(const MakeCase& make_case, const ops::Backend& backend = kFloat32Kernels) {
  const Tensor selection = random_selection(end_of_sample(96, 8), kSlots) * 2 + 1;
  selection.narrow(0, 2, 3).narrow(1, 5, kSlots - 5).fill_(-1);
  const Packing packing = end_of_sample(200, 8);
  const auto unselected = [&](const Tensor& keys) { return keys.slice(0, 0, packing.keys(), 2); };
  const Case attention = make_case(packing, selection);
  const Tensors clean = output_and_gradients(backend, attention.attend, attention.inputs);
  EXPECT_FALSE(unselected(clean.back()).any().item<bool>());

  for (const Tensor& input : attention.inputs) {
    if (input.size(0) == packing.keys()) unselected(input).fill_(NAN);
  }
  expect_close(output_and_gradients(backend, attention.attend, attention.inputs), clean, kExact);
}

// One query for each sequence, whose keys lie apart in a table, in another order than the queries.
Packing sequences_in_a_cache() {
  Packing packing{.name = "decoding", .runs = {}};
  int64_t first_key = 1000;
  for (const int64_t length : {1, 300, 12, 13, 130}) {
    const int64_t row = std::ssize(packing.runs);
    packing.runs.push_back({{row, row + 1}, length - 1, first_key -= length + 5});
  }
  return packing;
}

GLOAM_SUITE_FOR_EACH_TYPE(DecodeAttentionKernel);

TEST_P(DecodeAttentionKernel, MatchesTheReferenceOverKeysAndValues) {
  const Packing packing = sequences_in_a_cache();
  for (const FlashShape shape : {FlashShape{9, 3, 64, 64}, {4, 4, 21, 37}, {40, 1, 5, 3}}) {
    const Tensors in = flash_case(shape, packing, {}, type()).inputs;
    const auto attend = [&](const ops::Backend& backend) {
      const ops::Visibility visibility{.runs = packing.runs, .decoding = true};
      return Tensors{ops::flash_attention(backend, in[0], in[1], in[2], visibility, scale_for(shape.key_width))};
    };
    expect_close(attend(kFloat32Kernels), attend(kReferenceKernels));
    expect_same_bits_on_any_threads([&] { return attend(kFloat32Kernels); });
  }
}

TEST_P(DecodeAttentionKernel, MatchesTheReferenceOverLatents) {
  const Packing packing = sequences_in_a_cache();
  for (const Tensor& selection : {Tensor(), random_selection(packing, kSlots), random_selection(packing, 200)}) {
    for (const SparseShape shape : {SparseShape{16, 512, 64}, {4, 32, 0}, {19, 37, 6}}) {
      const Tensors in = sparse_case(shape, packing, selection, type()).inputs;
      const auto attend = [&](const ops::Backend& backend) {
        const ops::Visibility visibility{packing.runs, selection, /*decoding=*/true};
        return Tensors{ops::sparse_attention(backend, in[0], in[1], in[2], visibility, scale_for(shape.latent))};
      };
      expect_close(attend(kFloat32Kernels), attend(kReferenceKernels));
    }
  }
}

GLOAM_SUITE_FOR_EACH_TYPE(SparseAttentionKernel);

TEST_P(SparseAttentionKernel, TakesAnyWidthAndNumberOfHeads) {
  const Packing packing = end_of_sample(260, 9);
  for (const SparseShape shape :
       {SparseShape{16, 512, 64}, {4, 512, 0}, {1, 1, 1}, {5, 37, 6}, {19, 72, 9}, {70, 24, 8}}) {
    SCOPED_TRACE(concat(shape.heads, " heads of ", shape.latent, " + ", shape.rope_width));
    sparse_case(shape, packing, random_selection(packing, 200), type()).expect_matches_reference();
  }
}

TEST_P(SparseAttentionKernel, TakesAwkwardRuns) {
  for (const Packing& packing : awkward_packings(kSlots)) {
    SCOPED_TRACE(packing.name);
    sparse_case({3, 20, 6}, packing, random_selection(packing, kSlots), type()).expect_matches_reference();
    sparse_case({3, 20, 6}, packing, {}, type()).expect_matches_reference();
  }
}

TEST_P(SparseAttentionKernel, GivesZerosForAQueryWithNoKey) {
  expect_zeros_for_a_query_with_no_key([](const Packing& packing, const Tensor& selection) {
    return sparse_case({3, 20, 6}, packing, selection, type());
  });
}

TEST_P(SparseAttentionKernel, IgnoresUnselectedKeys) {
  expect_unselected_keys_ignored([](const Packing& packing, const Tensor& selection) {
    return sparse_case({3, 20, 6}, packing, selection, type());
  });
}

TEST_P(SparseAttentionKernel, GivesTheSameBitsOnAnyThreads) {
  const Packing packing = whole_samples({330, 70});
  const Case attention = sparse_case({5, 40, 8}, packing, random_selection(packing, 110), type());
  expect_same_bits_on_any_threads(attention.attend, attention.inputs);
}

GLOAM_SUITE_FOR_EACH_TYPE(FlashAttentionKernel);

TEST_P(FlashAttentionKernel, TakesAnyWidthAndGroupsOfHeads) {
  const Packing packing = end_of_sample(230, 100);
  for (const FlashShape shape : {FlashShape{2, 2, 256, 256}, {9, 3, 64, 64}, {4, 1, 37, 21}, {1, 1, 1, 1}}) {
    SCOPED_TRACE(concat(shape.heads, " heads over ", shape.key_heads, " of ", shape.key_width));
    flash_case(shape, packing, random_selection(packing, 50), type()).expect_matches_reference();
    flash_case(shape, packing, {}, type()).expect_matches_reference();
  }
}

TEST_P(FlashAttentionKernel, TakesAwkwardRuns) {
  for (const Packing& packing : awkward_packings(kSlots)) {
    SCOPED_TRACE(packing.name);
    flash_case({4, 2, 24, 20}, packing, random_selection(packing, kSlots), type()).expect_matches_reference();
    flash_case({2, 2, 24, 20}, packing, {}, type()).expect_matches_reference();
  }
}

TEST_P(FlashAttentionKernel, GivesZerosForAQueryWithNoKey) {
  expect_zeros_for_a_query_with_no_key([](const Packing& packing, const Tensor& selection) {
    return flash_case({4, 2, 24, 20}, packing, selection, type());
  });
}

TEST_P(FlashAttentionKernel, IgnoresUnselectedKeys) {
  expect_unselected_keys_ignored([](const Packing& packing, const Tensor& selection) {
    return flash_case({4, 2, 24, 20}, packing, selection, type());
  });
}

TEST_P(FlashAttentionKernel, GivesTheSameBitsOnAnyThreads) {
  const Packing packing = whole_samples({330, 70});
  for (const FlashShape shape : {FlashShape{2, 2, 40, 24}, {8, 1, 40, 24}}) {
    const Case attention = flash_case(shape, packing, random_selection(packing, 110), type());
    expect_same_bits_on_any_threads(attention.attend, attention.inputs);
  }
}

TEST_P(FlashAttentionKernel, ReadsExpandedKeysAndValuesWhereTheyLie) {
  for (const Packing& packing : awkward_packings(kSlots)) {
    for (const int64_t rope : {6, 0}) {
      SCOPED_TRACE(concat(packing.name, ", ", rope, " channels of RoPE"));
      const Tensor selection = random_selection(packing, kSlots);
      const Operation attend = [&](const ops::Backend& backend, const Tensors& in) {
        return ops::expanded_attention(backend, in[0], in[1], in[2], {packing.runs, selection}, scale_for(18 + rope));
      };
      Case{attend,
           {noise({packing.queries(), 3, 18 + rope}, type()), noise({packing.keys(), 3, 18 + 20}, type()),
            noise({packing.keys(), rope}, type())}}
          .expect_matches_reference();
    }
  }
}

// On many threads the backward pass cuts the keys elsewhere than the forward pass did.
TEST_P(FlashAttentionKernel, KeptScoresChangeNoBit) {
  std::vector<Packing> packings = awkward_packings(kSlots);
  packings.push_back(whole_samples({430, 70}));
  for (const Packing& packing : packings) {
    SCOPED_TRACE(packing.name);
    const Tensor selection = random_selection(packing, kSlots);
    const Tensors inputs{noise({packing.queries(), 2, 24}, type()), noise({packing.keys(), 2, 18 + 20}, type()),
                         noise({packing.keys(), 6}, type())};
    const auto results = [&](bool keeps_scores) {
      const Operation attend = [&](const ops::Backend& backend, const Tensors& in) {
        return ops::expanded_attention(backend, in[0], in[1], in[2], {packing.runs, selection}, 0.2, {},
                                       {.keeps_scores = keeps_scores});
      };
      return output_and_gradients({ops::Kernels::kFast, type()}, attend, inputs);
    };
    const Tensors kept = results(true);
    const Tensors recomputed = results(false);
    for (size_t index = 0; index < kept.size(); ++index) EXPECT_TRUE(is_close(kept[index], recomputed[index], kExact));
    expect_same_bits_on_any_threads([&] { return results(true); });
  }
}

TEST_P(SparseAttentionKernel, KeptScoresChangeNoBit) {
  const Packing packing = whole_samples({230, 70});
  const Tensor selection = random_selection(packing, 150);
  const Tensors inputs = sparse_case({19, 40, 8}, packing, selection, type()).inputs;
  const auto results = [&](bool keeps_scores) {
    const Operation attend = [&](const ops::Backend& backend, const Tensors& in) {
      return ops::sparse_attention(backend, in[0], in[1], in[2], {packing.runs, selection}, 0.2, {},
                                   {.keeps_scores = keeps_scores});
    };
    return output_and_gradients({ops::Kernels::kFast, type()}, attend, inputs);
  };
  const Tensors kept = results(true);
  const Tensors recomputed = results(false);
  for (size_t index = 0; index < kept.size(); ++index) EXPECT_TRUE(is_close(kept[index], recomputed[index], kExact));
}

// There the probabilities and the score gradients are rounded too, each by up to 2^-9 of itself. The errors of a
// sum's terms are independent, so together they are about that share of a typical result.
TEST(BFloat16AttentionKernel, StaysNearFloat32AndGivesTheSameBitsOnAnyThreads) {
  const Packing packing = whole_samples({201, 70, 1});
  const Tensor selection = random_selection(packing, 111);
  for (const Case& attention :
       {sparse_case({16, 128, 64}, packing, selection, at::kBFloat16),
        sparse_case({5, 38, 6}, packing, {}, at::kBFloat16), sparse_case({3, 37, 6}, packing, selection, at::kBFloat16),
        flash_case({4, 2, 64, 80}, packing, selection, at::kBFloat16),
        flash_case({2, 2, 22, 10}, packing, {}, at::kBFloat16)}) {
    const auto results = [&] { return output_and_gradients(kBFloat16Kernels, attention.attend, attention.inputs); };
    const Tensors found = results();
    const Tensors expected = output_and_gradients(kReferenceKernels, attention.attend, attention.inputs);
    for (size_t index = 0; index < found.size(); ++index) {
      const Tensor right = expected[index].to(at::kFloat);
      EXPECT_LT(((found[index] - right).norm() / right.norm()).item<double>(), 0x1p-7) << "in result " << index;
    }
    expect_same_bits_on_any_threads(results);
  }
}

// Kernel and reference could agree on a wrong meaning of runs or selections. This states it one query at a time.
Tensor attend_by_definition(const Tensor& queries, const Tensor& keys, const Tensor& values, const Packing& packing,
                            const Tensor& selection) {
  Tensors rows;
  for (const ops::Run& run : packing.runs) {
    for (int64_t row = run.rows.begin; row < run.rows.end; ++row) {
      const Tensor chosen = selection[row].masked_select(selection[row] >= 0) + run.first_key;
      const Tensor scores = (keys.index_select(0, chosen) * queries[row]).sum(2, /*keepdim=*/true);
      rows.push_back(((scores * scale_for(keys.size(2))).softmax(0) * values.index_select(0, chosen)).sum(0));
    }
  }
  return at::stack(rows);
}

TEST(Attention, BothFormsFollowTheDefinition) {
  const Packing packing{"", {{.rows = {0, 15}}, {.rows = {15, 20}, .position = 30, .first_key = 15}}};
  const Tensor selection = random_selection(packing, kSlots);
  const Case sparse = sparse_case({3, 20, 6}, packing, selection, at::kFloat);
  const Function over_latents = [&](const Tensors& in) {
    const Tensor keys = in[2].unsqueeze(1);
    return attend_by_definition(at::cat({in[0], in[1]}, 2), keys, keys.narrow(2, 0, 20), packing, selection);
  };
  expect_matches_float64(sparse.attend, over_latents, sparse.inputs, kFloat32Gradients);

  const Case flash = flash_case({6, 2, 24, 20}, packing, selection, at::kFloat);
  const Function over_heads = [&](const Tensors& in) {
    return attend_by_definition(in[0], in[1].repeat_interleave(3, 1), in[2].repeat_interleave(3, 1), packing,
                                selection);
  };
  expect_matches_float64(flash.attend, over_heads, flash.inputs, kFloat32Gradients);
}

TEST(Attention, TheSparseReferenceIgnoresUnselectedKeys) {
  expect_unselected_keys_ignored(
      [](const Packing& packing, const Tensor& selection) {
        return sparse_case({3, 20, 6}, packing, selection, at::kFloat);
      },
      kReferenceKernels);
}

TEST(Attention, StaysFiniteUnderHugeScores) {
  const Packing packing = whole_samples({150});
  const Tensor selection = random_selection(packing, 110);
  for (const Case& attention : {sparse_case({3, 20, 6}, packing, selection, at::kFloat),
                                flash_case({2, 2, 24, 20}, packing, selection, at::kFloat)}) {
    attention.inputs[0].mul_(1e4);
    for (const Tensor& result : output_and_gradients(kFloat32Kernels, attention.attend, attention.inputs)) {
      EXPECT_TRUE(result.isfinite().all().item<bool>());
    }
  }
}

TEST(Attention, RefusesRunsThatDoNotFit) {
  const Tensor x = at::ones({4, 1, 8});
  EXPECT_THROW(ops::flash_attention(kFloat32Kernels, x, x, x, {whole_samples({3}).runs}, 1), Error);
  EXPECT_THROW(ops::flash_attention(kFloat32Kernels, x, x, x, {end_of_sample(5, 4).runs}, 1), Error);
  EXPECT_THROW(
      ops::flash_attention(kFloat32Kernels, x, x, x, {whole_samples({4}).runs, at::zeros({4, 2}, at::kLong)}, 1),
      Error);
}

TEST(Attention, RefusesASelectionOfAKeyThatTheQueryDoesNotSee) {
  const Packing packing = whole_samples({4});
  const Tensor selection = random_selection(packing, 2);
  selection[2][1] = 3;
  for (const Case& attention : {sparse_case({1, 8, 0}, packing, selection, at::kFloat),
                                flash_case({1, 1, 8, 8}, packing, selection, at::kFloat)}) {
    EXPECT_THROW(attention.attend(kFloat32Kernels, attention.inputs), Error);
  }
}

GLOAM_SUITE_FOR_EACH_TYPE(AttentionInProduction);

TEST_P(AttentionInProduction, SparseAttention) {
  const Packing packing = end_of_sample(2600, 36);
  sparse_case({64, 512, 64}, packing, random_selection(packing, 2048), type()).expect_matches_reference();
}

TEST_P(AttentionInProduction, MaskedFlashAttention) {
  const Packing packing = end_of_sample(2140, 30);
  flash_case({64, 64, 256, 256}, packing, random_selection(packing, 2048), type()).expect_matches_reference();
}

}  // namespace
}  // namespace gloam::test
