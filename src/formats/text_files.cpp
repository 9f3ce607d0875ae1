#include "formats/text_files.h"

#include <regex>

#include "base/log.h"
#include "base/random.h"

namespace gloam {
namespace {

using Names = std::initializer_list<std::string_view>;

constexpr const char* kTokenizerConfig = "tokenizer_config.json";
constexpr const char* kGenerationConfig = "generation_config.json";
constexpr const char* kTemplate = "chat_template.jinja";
constexpr const char* kProcessorsTemplate = "chat_template.json";
constexpr std::string_view kTemplateFolder = "additional_chat_templates/";
constexpr const char* kEnds = "eos_token_id";

bool is_among(std::string_view name, Names names) { return std::ranges::find(names, name) != names.end(); }

bool is_vocabulary(std::string_view name) {
  return is_among(name, {"tokenizer.json", "tokenizer.model", "tiktoken.model", "vocab.json", "vocab.txt"}) ||
         name.ends_with(".tiktoken");
}

bool is_tokenizer(std::string_view name) {
  return is_vocabulary(name) ||
         is_among(name, {kTokenizerConfig, "special_tokens_map.json", "added_tokens.json", "merges.txt"});
}

bool is_template(std::string_view name) {
  return name == kTemplate || (name.starts_with(kTemplateFolder) && name.ends_with(".jinja"));
}

bool is_processor_config(std::string_view name) {
  return is_among(name, {"processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"});
}

// "module.Class" is in module.py. With "org/name--" before it, it is in another repository.
std::optional<std::string> file_of_class(const Json& reference) {
  static const std::regex kLocal(R"((\w{1,200})\.\w{1,200})");
  const std::string text = reference.is_string() ? reference.get<std::string>() : "";
  std::smatch match;
  return std::regex_match(text, match, kLocal) ? std::optional(match.str(1) + ".py") : std::nullopt;
}

// The modules that these configs name, and those that they import from beside them.
std::set<std::string> find_code(const fs::path& folder, const std::vector<fs::path>& configs) {
  std::vector<std::string> wanted;
  for (const fs::path& config : configs) {
    if (!fs::is_regular_file(folder / config)) continue;
    const Json values = Json::parse(read_file(folder / config), nullptr, /*allow_exceptions=*/false);
    if (!values.contains("auto_map")) continue;
    for (const Json& reference : values["auto_map"].flatten()) wanted.push_back(file_of_class(reference).value_or(""));
  }
  static const std::regex kImport(R"(\bfrom {1,9}\.(?: {1,9}import {1,9})?(\w{1,200}))");
  std::set<std::string> found;
  while (!wanted.empty()) {
    const std::string name = wanted.back();
    wanted.pop_back();
    if (!fs::is_regular_file(folder / name) || !found.insert(name).second) continue;
    const std::string source = read_file(folder / name);
    for (std::sregex_iterator match(source.begin(), source.end(), kImport), end; match != end; ++match) {
      wanted.push_back(match->str(1) + ".py");
    }
  }
  return found;
}

// The hub's cache links a snapshot's files to its repository's blobs, and those to the blobs of the whole cache. A
// folder may also mirror another checkpoint link by link.
// NOLINTNEXTLINE(misc-no-recursion): each call follows a link of config.json, and the system bounds those
bool stays_with_model(const fs::path& folder, const fs::path& name) {
  const fs::path home = fs::canonical(folder);
  const fs::path target = fs::canonical(folder / name);
  std::vector<fs::path> places{home};
  for (fs::path above = home; above.has_relative_path(); above = above.parent_path()) {
    if (above.filename() != "snapshots") continue;
    places.insert(places.end(), {above.parent_path() / "blobs", above.parent_path().parent_path() / "blobs"});
  }
  const auto holds_target = [&](const fs::path& place) { return target.native().starts_with(place.native() + "/"); };
  if (std::ranges::any_of(places, holds_target)) return true;
  if (!fs::is_symlink(folder / "config.json")) return false;
  const fs::path mirrored = fs::canonical((home / fs::read_symlink(home / "config.json")).parent_path());
  return mirrored != home && fs::exists(mirrored / name) && fs::canonical(mirrored / name) == target &&
         stays_with_model(mirrored, name);
}

std::vector<int64_t> end_tokens_of(const Config& config) {
  const Json& ends = config.value(kEnds);
  const Json list = ends.is_array() || ends.is_null() ? ends : Json::array({ends});
  config.check(std::ranges::all_of(list, &Json::is_number_integer), kEnds, " must be a token's id or a list of them.");
  return {list.begin(), list.end()};
}

// Returns whether any was new.
bool append_new(std::vector<int64_t>& list, const std::vector<int64_t>& ids) {
  const size_t before = list.size();
  for (const int64_t id : ids) {
    if (std::ranges::count(list, id) == 0) list.push_back(id);
  }
  return list.size() > before;
}

}  // namespace

std::vector<fs::path> text_files(const fs::path& folder) {
  std::vector<fs::path> files;
  std::vector<fs::path> configs{"config.json"};
  for (const fs::path& place : {folder, folder / kTemplateFolder}) {
    for (const fs::path& file : list_folder(place)) {
      const std::string name = (place == folder ? "" : std::string(kTemplateFolder)) + file.filename().string();
      const bool describes_text = is_tokenizer(name) || is_template(name) || is_processor_config(name) ||
                                  is_among(name, {kGenerationConfig, kProcessorsTemplate});
      if (describes_text && fs::is_regular_file(file)) files.emplace_back(name);
      if (name == kTokenizerConfig || is_processor_config(name)) configs.emplace_back(name);
    }
  }
  for (const std::string& module : find_code(folder, configs)) files.emplace_back(module);
  return files;
}

std::vector<fs::path> checkpoint_files(const fs::path& folder) {
  static const std::regex kWeights(R"(model(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json)");
  std::vector<fs::path> files = text_files(folder);
  if (fs::exists(folder / "config.json")) files.insert(files.begin(), "config.json");
  for (const fs::path& entry : list_folder(folder)) {
    if (std::regex_match(entry.filename().string(), kWeights)) files.push_back(entry.filename());
  }
  return files;
}

TextFiles::TextFiles(const fs::path& folder) {
  for (const fs::path& name : text_files(folder)) {
    contents_[name] = read_file(folder / name);
    origins_[name] = folder / name;
    if (!stays_with_model(folder, name)) linked_from_outside_.insert(folder / name);
  }
}

uint64_t TextFiles::fingerprint() const {
  uint64_t hash = 0;
  for (const auto& [name, content] : contents_) hash = derive(derive(hash, name), content);
  return hash;
}

Config TextFiles::parsed(const std::string& name) const {
  const std::string where = origins_.contains(name) ? origins_.at(name).string() : name;
  return {contents_.contains(name) ? parse_object(contents_.at(name), where) : Json::object(), where};
}

void TextFiles::store(const std::string& name, const Json& values) { contents_[name] = values.dump(2) + "\n"; }

void TextFiles::erase_if(bool (*matches)(std::string_view)) {
  std::erase_if(contents_, [&](const auto& file) { return matches(file.first); });
  std::erase_if(origins_, [&](const auto& file) { return matches(file.first); });
}

bool TextFiles::has_template() const {
  return std::ranges::any_of(contents_, [](const auto& file) { return is_template(file.first); }) ||
         contents_.contains(kProcessorsTemplate) || parsed(kTokenizerConfig).has("chat_template");
}

void TextFiles::unpack_templates() {
  static const std::regex kPlainName(R"([\w-]{1,200})");
  for (const char* holder : {kTokenizerConfig, kProcessorsTemplate}) {
    const Config config = parsed(holder);
    if (!config.has("chat_template")) continue;
    const Json& packed = config.value("chat_template");
    const Json list = packed.is_array() ? packed : Json::array({{{"name", "default"}, {"template", packed}}});
    const bool outranked = std::ranges::any_of(contents_, [](const auto& file) { return is_template(file.first); });
    for (const Json& entry : outranked ? Json::array() : list) {
      const Config named(entry, config.where() + ": chat_template");
      const std::string name = named.text("name");
      named.check(std::regex_match(name, kPlainName), "a template's name may hold only letters, digits, _ and -.");
      contents_[name == "default" ? kTemplate : concat(kTemplateFolder, name, ".jinja")] = named.text("template");
    }
    Json values = config.values();
    values.erase("chat_template");
    store(holder, values);
  }
  contents_.erase(kProcessorsTemplate);
}

std::optional<int64_t> TextFiles::tokenizers_end() const {
  const Json named = parsed(kTokenizerConfig).value("eos_token");
  const Json spelling = named.is_object() ? named.value("content", Json()) : named;
  if (!spelling.is_string()) return std::nullopt;
  const Config tokenizer = parsed("tokenizer.json");
  for (const Json& token : tokenizer.value("added_tokens")) {
    const Config added(token, tokenizer.where() + ": added_tokens");
    if (added.value("content") == spelling) return added.integer("id", 0);
  }
  return std::nullopt;
}

void TextFiles::overlay(TextFiles adapter) {
  const auto is_known = [&](const auto& file) {
    return contents_.contains(file.first) && contents_.at(file.first) == file.second;
  };
  if (std::ranges::all_of(adapter.contents_, is_known)) return;
  const std::vector<int64_t> own_ends = end_tokens_of(parsed(kGenerationConfig));
  added_ends_ = end_tokens_of(adapter.parsed(kGenerationConfig));
  std::erase_if(added_ends_, [&](int64_t id) { return std::ranges::count(own_ends, id) > 0; });

  unpack_templates();
  if (adapter.has_template()) erase_if(is_template);
  if (std::ranges::any_of(adapter.contents_, [](const auto& file) { return is_vocabulary(file.first); })) {
    // A lone tokenizer.json needs the base's settings.
    erase_if(adapter.contents_.contains(kTokenizerConfig) ? is_tokenizer : is_vocabulary);
  }
  adapter.contents_.merge(contents_);
  adapter.origins_.merge(origins_);
  contents_ = std::move(adapter.contents_);
  origins_ = std::move(adapter.origins_);
  linked_from_outside_.merge(adapter.linked_from_outside_);
}

void TextFiles::replace_templates(const std::string& source) {
  unpack_templates();
  erase_if(is_template);
  contents_[kTemplate] = source;
}

bool TextFiles::has_template_of(const fs::path& folder) const {
  const auto own = contents_.find(kTemplate);
  return !fs::exists(folder / kTemplate) || (own != contents_.end() && own->second == read_file(folder / kTemplate));
}

void TextFiles::wrap_templates(const std::string& before, const std::string& after, const std::string& drop_from) {
  if (before.empty() && after.empty() && drop_from.empty()) return;
  unpack_templates();
  for (auto& [name, source] : contents_) {
    if (!is_template(name)) continue;
    if (!drop_from.empty() && source.find(drop_from) != std::string::npos) {
      source.erase(source.find(drop_from));
    } else if (source.ends_with('\n')) {  // Jinja drops that, but would print it once something follows
      source.erase(source.size() - (source.ends_with("\r\n") ? 2 : 1));
    }
    source = concat(before, source, after, "\n");
  }
}

void TextFiles::add_end_tokens(const std::vector<int64_t>& ids, const Config& model) {
  // Without a generation config, transformers makes one from the model's.
  const Config generation = parsed(kGenerationConfig);
  const bool exists = contents_.contains(kGenerationConfig);
  std::vector<int64_t> ends = end_tokens_of(exists ? generation : model);
  if (!append_new(ends, ids)) return;
  append_new(ends, end_tokens_of(model));
  Json values = generation.values();
  for (const char* key : {"bos_token_id", "pad_token_id"}) {
    if (!exists && model.has(key)) values[key] = model.value(key);
  }
  values[kEnds] = ends;
  store(kGenerationConfig, values);
  append_new(added_ends_, ids);
}

void TextFiles::describe_in(Json& config) const {
  Json& text = config.contains("text_config") ? config["text_config"] : config;
  for (Json* part : {&text, &config}) {
    if (part != &text && !part->contains(kEnds)) continue;
    std::vector<int64_t> ends = added_ends_.empty() ? added_ends_ : end_tokens_of({*part, "the model's config"});
    if (append_new(ends, added_ends_)) (*part)[kEnds] = ends;
  }
  const auto is_missing = [&](const Json& reference) {
    const std::optional<std::string> file = file_of_class(reference);
    return file && !contents_.contains(*file);
  };
  if (config.contains("auto_map") && std::ranges::any_of(config["auto_map"].flatten(), is_missing)) {
    log::info("The config's auto_map is left out, since the model's folder lacks the code that it names.");
    config.erase("auto_map");
  }
}

void TextFiles::require_own() const {
  for (const auto& [name, origin] : origins_) {
    require(!linked_from_outside_.contains(origin), origin.string(),
            " is a link that leads out of its folder, and gloam copies no file from elsewhere into a result. Replace "
            "the link with a copy if the file belongs to the model, or else remove it.");
  }
}

void TextFiles::write(const fs::path& folder) const {
  for (const auto& [name, content] : contents_) {
    fs::create_directories((folder / name).parent_path());
    write_file(folder / name, content);
  }
  // Beside an adapter, nothing names the code of the model itself.
  const std::vector<fs::path> named = text_files(folder);
  for (const auto& [name, content] : contents_) {
    if (std::ranges::count(named, fs::path(name)) == 0) fs::remove(folder / name);
  }
}

}  // namespace gloam
