#include "formats/tensor_files.h"

#include <fcntl.h>

#include <iomanip>

#include "base/error.h"
#include "base/json.h"
#include "formats/tensor_names.h"

namespace gloam {
namespace {

constexpr uintmax_t kLargestIndex = 100'000'000;  // GLM-5's tensors in FP8 take about a tenth of that

fs::path single_file_of(const fs::path& folder, const std::string& stem) { return folder / (stem + ".safetensors"); }
fs::path index_of(const fs::path& folder, const std::string& stem) {
  return folder / (stem + ".safetensors.index.json");
}

// The file of each tensor.
nlohmann::json read_index(const fs::path& index_file) {
  const std::string where = index_file.string();
  require(!fs::is_regular_file(index_file) || fs::file_size(index_file) <= kLargestIndex, where,
          " is larger than an index may be (100 MB). Check that it is the right file.");
  nlohmann::json index = parse_table(read_file(index_file), where);
  require(index.contains("weight_map") && index["weight_map"].is_object(), where, " has no weight_map.");
  for (const auto& item : index["weight_map"].items()) {
    require(item.value().is_string() && item.value().get<std::string>().find('/') == std::string::npos, where,
            ": the shard of ", item.key(), " must be a file in the same folder.");
  }
  return std::move(index["weight_map"]);
}

std::set<std::string> shards_of(const nlohmann::json& files_by_tensor, const TensorFilter& wanted) {
  std::set<std::string> file_names;
  for (const auto& item : files_by_tensor.items()) {
    if (!wanted || wanted(item.key())) file_names.insert(item.value().get<std::string>());
  }
  return file_names;
}

MappedTensors read_shards(const fs::path& index_file, const TensorFilter& wanted) {
  const std::string where = index_file.string();
  const nlohmann::json files_by_tensor = read_index(index_file);
  const std::set<std::string> file_names = shards_of(files_by_tensor, wanted);
  MappedTensors tensors;
  for (const std::string& file_name : file_names) {
    const fs::path file = index_file.parent_path() / file_name;
    require(fs::is_regular_file(file), where, " lists ", file_name, ", which is missing. Download or copy it.");
    for (auto& [name, tensor] : read_safetensors(file)) {
      require(files_by_tensor.contains(name) && files_by_tensor[name] == file_name, file.string(), " holds ", name,
              ", which the index does not place there. The folder may mix files of two checkpoints.");
      tensors.emplace(name, std::move(tensor));
    }
  }
  for (const auto& item : files_by_tensor.items()) {
    if (!file_names.contains(item.value().get_ref<const std::string&>())) continue;
    require(tensors.contains(item.key()), where, " places ", item.key(), " in ", item.value().get<std::string>(),
            ", which does not hold it. The folder may mix files of two checkpoints.");
  }
  return tensors;
}

std::string five_digits(size_t number) { return concat(std::setfill('0'), std::setw(5), number); }

}  // namespace

MappedTensors read_tensor_files(const fs::path& folder, const std::string& stem, const TensorFilter& wanted) {
  const fs::path single = single_file_of(folder, stem);
  const fs::path index = index_of(folder, stem);
  require(has_tensor_files(folder, stem), folder.string(), " has no ", single.filename().string(), " and no ",
          index.filename().string(), ". gloam reads only safetensors files.");
  require(!fs::exists(single) || !fs::exists(index), folder.string(), " has both ", single.filename().string(), " and ",
          index.filename().string(), ". Remove the one that an earlier save left behind.");
  MappedTensors tensors = fs::exists(single) ? read_safetensors(single) : read_shards(index, wanted);
  if (wanted) std::erase_if(tensors, [&](const auto& entry) { return !wanted(entry.first); });
  return tensors;
}

std::set<std::string> list_shards(const fs::path& folder, const std::string& stem, const TensorFilter& wanted) {
  const fs::path index = index_of(folder, stem);
  return fs::exists(index) ? shards_of(read_index(index), wanted) : std::set<std::string>();
}

bool has_tensor_files(const fs::path& folder, const std::string& stem) {
  return fs::exists(single_file_of(folder, stem)) || fs::exists(index_of(folder, stem));
}

TensorFileWriter::TensorFileWriter(fs::path folder, std::string stem, const std::vector<TensorInfo>& tensors,
                                   int64_t most_shard_bytes)
    : folder_(std::move(folder)), stem_(std::move(stem)), shards_(1) {
  const auto [stored, pieces] = stem_ == "model" ? restacked(tensors) : Restacked{tensors, {}};
  for (const TensorInfo& tensor : stored) {
    if (shards_.back().data_bytes > 0 && tensor.bytes() > most_shard_bytes - shards_.back().data_bytes) {
      shards_.emplace_back();
    }
    shards_.back().tensors.push_back(tensor);
    shards_.back().data_bytes += tensor.bytes();
  }
  for (size_t number = 0; number < shards_.size(); ++number) {
    Shard& shard = shards_[number];
    const std::string part =
        shards_.size() == 1 ? "" : concat("-", five_digits(number + 1), "-of-", five_digits(shards_.size()));
    shard.file_name = concat(stem_, part, ".safetensors");
    // Widest types first, which leaves every tensor aligned.
    std::ranges::sort(shard.tensors, {}, [](const TensorInfo& tensor) {
      return std::pair(-static_cast<int64_t>(at::elementSize(tensor.type)), std::string_view(tensor.name));
    });
    int64_t offset = std::ssize(safetensors_header(shard.tensors));
    for (const TensorInfo& tensor : shard.tensors) {
      locations_.emplace(tensor.name, Location{tensor, number, offset});
      offset += tensor.bytes();
    }
  }
  for (const auto& [info, stack, offset] : pieces) {
    const Location& whole = locations_.at(stack);
    locations_.emplace(info.name, Location{info, whole.shard, whole.offset + offset});
  }
}

void TensorFileWriter::create() const {
  nlohmann::json files_by_tensor;
  int64_t total = 0;
  for (const Shard& shard : shards_) {
    const std::string header = safetensors_header(shard.tensors);
    const File file(folder_ / shard.file_name, O_WRONLY | O_CREAT | O_TRUNC);
    file.write_at(0, header);
    file.resize(std::ssize(header) + shard.data_bytes);
    file.sync();
    for (const TensorInfo& tensor : shard.tensors) files_by_tensor[tensor.name] = shard.file_name;
    total += shard.data_bytes;
  }
  if (shards_.size() == 1) return;
  const nlohmann::json index{{"metadata", {{"total_size", total}}}, {"weight_map", files_by_tensor}};
  write_file(index_of(folder_, stem_), index.dump(2) + "\n");
}

void TensorFileWriter::write(const std::string& name, const Box& box, const Tensor& values) {
  const auto& [info, shard, offset] = locations_.at(name);
  require(values.sizes().equals(box.shape()), "cannot write ", name, ": values of shape ", values.sizes(),
          " do not fill their box");
  if (values.numel() == 0) return;
  if (!open_file_ || open_shard_ != shard) {
    finish();
    open_file_ = std::make_unique<File>(folder_ / shards_[shard].file_name, O_WRONLY);
    open_shard_ = shard;
  }
  const Tensor data = values.detach().to(at::kCPU, info.type).contiguous();
  const std::string_view bytes(static_cast<const char*>(data.const_data_ptr()), data.nbytes());
  if (data.sizes().equals(info.shape)) return open_file_->write_at(offset, bytes);

  const int64_t row_bytes = info.bytes() / info.shape[0];
  const int64_t piece_bytes = std::ssize(bytes) / data.size(0);
  const int64_t first = offset + box.ranges[0].begin * row_bytes;
  if (piece_bytes == row_bytes) return open_file_->write_at(first, bytes);
  const int64_t indent = box.ranges[1].begin * row_bytes / info.shape[1];
  for (int64_t row = 0; row < data.size(0); ++row) {
    open_file_->write_at(first + row * row_bytes + indent, bytes.substr(row * piece_bytes, piece_bytes));
  }
}

void TensorFileWriter::finish() {
  if (open_file_) open_file_->sync();
  open_file_.reset();
}

}  // namespace gloam
