#include "tasks/logprobs_file.h"

#include <random>

#include "base/json.h"
#include "formats/peft.h"

namespace gloam {
namespace {

bool holds_only_logprobs(const fs::path& path) {
  constexpr std::string_view kStart = R"({"logprobs":[)";
  std::ifstream file(path);
  require_system(file.good(), "cannot read ", path.string());
  std::string start(kStart.size(), '\0');
  for (std::string rest; file.peek() != std::ifstream::traits_type::eof();) {
    if (!file.read(start.data(), std::ssize(start)) || start != kStart || !std::getline(file, rest)) return false;
    if (!rest.ends_with("]}") || rest.find('"') != std::string::npos) return false;
  }
  return true;
}

// A loader would take it for a part of the model, whether it is there yet or not.
bool is_named_like_part_of_model(const fs::path& path) {
  const fs::path folder = fs::absolute(path).parent_path();
  return std::ranges::count(std::array{".json", ".safetensors", ".jinja"}, path.extension()) > 0 &&
         (has_tensor_files(folder, "model") || has_tensor_files(folder, kAdapterStem));
}

void require_replaceable(const fs::path& path) {
  require(!fs::is_directory(path), "--logprobs ", path.string(), " is a folder, but must be a file.");
  require(!fs::exists(path) || (fs::is_regular_file(path) && holds_only_logprobs(path)), "--logprobs would replace ",
          path.string(), ", which is not an earlier result of that option. Name another file.");
  require(!is_named_like_part_of_model(path), "--logprobs ", path.string(),
          " could be taken for a file of the model beside it. End its name with .jsonl.");
}

}  // namespace

LogprobsFile::LogprobsFile(fs::path path) : path_(std::move(path)) {
  if (!fs::is_fifo(path_) && !fs::is_character_file(path_)) {
    require_replaceable(path_);
    // A name of its own, so that two commands with one --logprobs cannot mix their lines.
    draft_ = concat(staging_path(path_).string(), "-", std::hex, std::random_device()());
  }
  stream_.open(draft_.value_or(path_));
  require_system(stream_.good(), "cannot write ", path_.string());
}

LogprobsFile::~LogprobsFile() {
  std::error_code already_renamed;
  if (draft_) fs::remove(*draft_, already_renamed);
}

void LogprobsFile::add(const Batch& batch, const Tensor& logprobs) {
  const auto* values = logprobs.const_data_ptr<float>();
  for (int64_t sample = 0; sample < std::ssize(batch.samples()); ++sample) {
    const Range tokens = batch.tokens_of(sample);
    stream_ << to_line({{"logprobs", std::vector(values + tokens.begin, values + tokens.end - 1)}}) << '\n';
  }
  require_system(stream_.good(), "cannot write ", path_.string());
}

void LogprobsFile::finish() {
  stream_.close();
  require_system(stream_.good(), "cannot write ", path_.string());
  if (!draft_) return;
  require_replaceable(path_);  // again, since an evaluation can take hours
  fs::rename(*draft_, fs::weakly_canonical(path_));
}

}  // namespace gloam
