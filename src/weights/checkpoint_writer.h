// Writing a Hugging Face checkpoint, tensor by tensor: in which precision each goes, and what its config then says.
#pragma once

#include <unordered_set>

#include "formats/text_files.h"
#include "weights/quantizer.h"
#include "weights/saving.h"

namespace gloam {

class CheckpointWriter {
 public:
  // Is shown some rows of a computed matrix as the file holds them.
  using Witness = std::function<void(Range rows, const Stored& saved)>;

  // With no `type`, each tensor is saved as it came, or widened if it came quantised and it has changed, or one that
  // servers stack with it has. Shared experts take the precision of the routed ones. FP8 means the family's published
  // choice of tensors.
  CheckpointWriter(Json config, std::optional<at::ScalarType> type, World& world);

  // Instead of a `type`, on one rank. What the quantizer leaves is saved as it came, but widened.
  void quantize_with(Quantizer& quantizer) { quantizer_ = &quantizer; }

  // One that was tuned earlier is rounded like a changed one. `name` is its own, or that of the tensor it copies.
  void add_unchanged(const Weights& source, const TensorInfo& original, const std::string& name);
  // `values` gives the whole tensor in float32, and runs on one rank.
  void add_new(const TensorInfo& original, std::function<Tensor()> values);

  // These two are rounded without bias. Copies of one tensor stay equal, since they share `name` or `parameter`.
  void add_changed(const TensorInfo& original, const std::string& name, std::function<Tensor()> values,
                   Witness witness = nullptr);
  void add_trained(const TensorInfo& original, const Parameter& parameter, std::optional<at::ScalarType> exact_type);

  // Also writes the config and the text files.
  void write(const fs::path& folder, const TextFiles& text, int64_t most_shard_bytes = kDefaultShardBytes);

 private:
  // Its values come from one of `source`, `values` and `parameter`.
  struct Entry {
    TensorInfo original;
    const Weights* source = nullptr;
    std::function<Tensor()> values{};
    std::string changed_as{};  // the name that keys its rounding, if it has changed now or earlier
    Witness witness{};
    const Parameter* parameter = nullptr;
    std::optional<at::ScalarType> exact_type{};
    Tensor scales{};  // of a trained matrix that goes as FP8

    Stored whole() const { return source != nullptr ? source->view(original.name) : Stored(values()); }
    bool came_quantized() const { return original.type == at::kFloat8_e4m3fn || original.type == kFourBits; }
  };

  void widen_unless_copied(TensorInfo& info, const std::unordered_set<std::string>& widened) const;
  std::vector<TensorInfo> choose_types() const;
  Tensor new_scales(const TensorInfo& saved) const;
  void turn_peaks_into_scales(const std::string& name, const Tensor& peaks) const;
  void agree_on_trained_scales(const std::vector<TensorInfo>& saved);
  static Stored rounded(const Entry& entry, const TensorInfo& saved, const Box& box, const Stored& part);
  void write_trained(const Entry& entry, const TensorInfo& saved, TensorFileWriter& files) const;
  void write_whole(const Entry& entry, const TensorInfo& saved, TensorFileWriter& files) const;
  void write_parts(const Entry& entry, const TensorInfo& saved, TensorFileWriter& files) const;
  void describe_precision(Json& config, const std::vector<TensorInfo>& saved) const;
  Json saved_config(const std::vector<TensorInfo>& saved) const;

  Config config_;
  std::optional<at::ScalarType> type_;
  Quantizer* quantizer_ = nullptr;
  World* world_;
  std::array<int64_t, 2> block_;
  bool power_of_two_scales_;
  std::vector<Entry> entries_;
};

}  // namespace gloam
