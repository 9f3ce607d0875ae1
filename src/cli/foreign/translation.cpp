#include "cli/foreign/translation.h"

#include <algorithm>
#include <map>
#include <regex>

#include "base/printable.h"
#include "cli/foreign/vocabulary.h"
#include "cli/options.h"
#include "cli/recipe_file.h"
#include "cli/values.h"

namespace gloam::cli::foreign {
namespace {

using Texts = std::vector<std::string>;

// At least one.
Texts texts_of(const Json& value) {
  Texts texts;
  for (const Json& item : value.is_array() ? value : Json::array({value})) {
    texts.push_back(item.is_string() ? item.get<std::string>() : to_line(item));
  }
  if (texts.empty()) texts.emplace_back();
  return texts;
}

// Each step takes the options that it has carried over out of the job. What is left at the end gets a note.
class Translator {
 public:
  Translator(Job job, int64_t devices) : job_(std::move(job)), devices_(devices) {
    const Json given = job_.options;
    for (const auto& item : given.items()) {
      if (item.value().empty()) job_.options.erase(item.key());
    }
  }

  Translation run() && {
    choose_objective();
    choose_tuner();
    choose_targets();
    choose_trackers();
    list_datasets("dataset", {"dataset", "datasets", "dataset_name", "pretraining_dataset"});
    list_datasets("eval-dataset", {"val_dataset", "eval_dataset", "test_datasets"});
    take({"dataset_dir"});
    read_system_file();
    convert_values();
    rename();
    add_defaults();
    count_batch();
    settle_dropout();
    limit_rows();
    drop_what_cannot_act();
    explain_the_rest();
    return std::move(result_);
  }

 private:
  bool is(Trainer trainer) const { return job_.trainer == trainer; }
  bool has(const char* ours) const { return result_.recipe.contains(ours); }
  std::string text(const char* ours) const { return texts_of(result_.recipe.value(ours, Json(""))).front(); }

  template <typename... Parts>
  void note(const Parts&... parts) {
    result_.notes.push_back(concat(parts...));
  }

  // The value of the first of these that the job has, with commas between several, or else `fallback`.
  std::string take(std::initializer_list<const char*> names, const std::string& fallback = "") {
    const auto* name = std::ranges::find_if(names, [&](const char* each) { return job_.options.contains(each); });
    if (name == names.end()) return fallback;
    const std::string value = join(texts_of(job_.options[*name]), ",");
    job_.options.erase(*name);
    return value;
  }
  bool take_flag(std::initializer_list<const char*> names) { return parse_truth(take(names)).value_or(false); }

  int64_t take_count(std::initializer_list<const char*> names, int64_t fallback) {
    return parse_value({"", Kind::kInteger, "", "", 0, "", 1, 1e5}, take(names, concat(fallback)), *names.begin());
  }

  // A value that our option does not take is left out, with the reason.
  void set(const std::string& ours, const std::string& value, const std::string& theirs) {
    try {
      result_.recipe[ours] = parse_value(*find_option(ours, kTrain), value, "--" + ours);
    } catch (const UsageError& refusal) {
      note(theirs, " is left out: ", refusal.what());
    }
  }

  void choose_objective() {
    std::string kind = take({"stage", "rlhf_type", "rl"}, job_.command == "rlhf" ? "dpo" : job_.command);
    if (kind.empty() && is(Trainer::kTrl)) note("A recipe of TRL does not name its trainer. This is for SFTTrainer.");
    if (kind.empty() || kind == "pt" || kind == "train") kind = "sft";
    if (kind == "dpo") {
      const std::string loss = take({"pref_loss", "loss_type", "dpo_loss_type"}, "sigmoid");
      kind = loss == "sigmoid" ? kind : loss;
    }
    const std::string task = take({"task_type"}, "causal_lm");
    require(task == "causal_lm" && !take_flag({"reward_model"}) && !job_.options.contains("num_labels"),
            "this job trains a classifier, a reward model or embeddings, and gloam trains only language models.");
    const Texts ours = split(find_option("objective", kTrain)->placeholder, '|');
    require(std::ranges::count(ours, kind) > 0, "this job's objective is ", kind, ", and gloam has only ", join(ours),
            ".");
    result_.recipe["objective"] = kind;
    if (kind != "grpo") return;
    if (const Json nested = job_.options.value("trl", Json()); nested.is_object()) job_.options.update(nested);
    job_.options.erase("trl");  // Axolotl's section for GRPO
  }

  void choose_tuner() {
    const bool is_full = is(Trainer::kAxolotl) || (is(Trainer::kTrl) && !take_flag({"use_peft"}));
    std::string tuner =
        take({"tuner_type", "train_type", "sft_type", "finetuning_type", "adapter"}, is_full ? "full" : "lora");
    if (tuner == "qlora") tuner = "lora";  // the quantisation has its own key, and so its own note
    require(tuner == "lora" || tuner == "full", "this job's tuner is ", tuner,
            ", and gloam has lora and full. --train-only limits either to some tensors.");
    result_.recipe["tuner"] = tuner;
  }

  void choose_targets() {
    const bool all = take_flag({"lora_target_linear"});
    const std::string targets = take({"target_modules", "lora_target", "lora_target_modules"});
    if (text("tuner") != "lora") return;
    if (!all && targets.empty() && (is(Trainer::kTrl) || is(Trainer::kAxolotl))) {
      return note("The job leaves its targets to PEFT, and the recipe to gloam, which adapts more modules.");
    }
    if (!all && targets.find_first_of("\\[(*|") != std::string::npos) {
      return note("The targets are left out: --target-modules takes names, and no regular expression.");
    }
    set("target-modules", all || targets.empty() || targets == "all" ? "all-linear" : targets, "The list of targets");
  }

  // Axolotl switches a tracker on by naming its project.
  void choose_trackers() {
    const Texts asked = split(take({"report_to"}), ',');
    const Texts known = split(find_option("report-to", kTrain)->placeholder, ',');
    Texts trackers;
    for (const std::string& name : known) {
      const bool has_project = is(Trainer::kAxolotl) && name == "wandb" && job_.options.contains("wandb_project");
      if (take_flag({("use_" + name).c_str()}) || has_project || std::ranges::count(asked, name) > 0) {
        trackers.push_back(name);
      }
    }
    if (!trackers.empty()) set("report-to", join(trackers, ","), "report_to");
    for (const std::string& name : asked) {
      const bool is_met =
          name.empty() || name == "none" || name == "tensorboard" || std::ranges::count(known, name) > 0;
      if (!is_met) note("report_to has ", name, ", and gloam reports only to ", join(known), " and TensorBoard.");
    }
  }

  // LLaMA-Factory's datasets are names in a register, which is looked for from the current folder.
  std::string registered(const std::string& name) {
    const fs::path folder = texts_of(job_.options.value("dataset_dir", Json("data"))).front();
    const fs::path file = folder / "dataset_info.json";
    const Json entry = fs::exists(file) ? parse_object(read_file(file), file.string()).value(name, Json()) : Json();
    if (entry.contains("columns")) note("The dataset ", name, " has its own columns. Check it with `gloam preview`.");
    if (entry.contains("hf_hub_url")) return texts_of(entry["hf_hub_url"]).front();
    if (entry.contains("file_name")) return folder / texts_of(entry["file_name"]).front();
    note("The dataset ", name, " is not in ", file.string(), ". Write its file or its hub id into the recipe.");
    return name;
  }

  void add_dataset(const char* ours, const Json& item) {
    if (item.is_object()) {
      Json rest = item;
      for (const char* name : {"path", "ds_type"}) rest.erase(name);
      if (rest.value("type", Json()) == "chat_template") rest.erase("type");
      const std::string path = texts_of(item.value("path", Json(""))).front();
      if (!rest.empty()) note("Of the dataset ", path, ", this is left out: ", to_line(rest), ".");
      return result_.recipe[ours].push_back(path);
    }
    for (const std::string& source : split(texts_of(item).front(), ',')) {
      const size_t rows = is(Trainer::kSwift) ? source.rfind('#') : std::string::npos;
      if (std::string_view(ours) == "dataset") {
        row_counts_.insert(rows != std::string::npos ? source.substr(rows + 1) : "");
      } else if (rows != std::string::npos) {
        note("All rows of the validation set ", source, " are used, since --max-rows is for the training data.");
      }
      std::string name = source.substr(0, rows);
      name.erase(0, name.find_first_not_of(' '));
      result_.recipe[ours].push_back(is(Trainer::kLlamaFactory) ? registered(name) : name);
    }
  }

  void list_datasets(const char* ours, std::initializer_list<const char*> names) {
    for (const char* name : names) {
      if (!job_.options.contains(name)) continue;
      const Json value = job_.options[name];
      for (const Json& item : value.is_array() ? value : Json::array({value})) add_dataset(ours, item);
      job_.options.erase(name);
    }
  }

  // ms-swift reads a system prompt from a .txt file, and in any other takes \n for a line break.
  void read_system_file() {
    if (!is(Trainer::kSwift) || !job_.options.contains("system")) return;
    const std::string system = take({"system"});
    if (!system.ends_with(".txt")) {
      return set("system", std::regex_replace(system, std::regex(R"(\\n)"), "\n"), "system");
    }
    const std::optional<std::string> text =
        fs::is_regular_file(system) ? utf8_text(read_recipe_bytes(system)) : std::nullopt;
    if (!text) return note("system is left out, since there is no UTF-8 file ", system, ". Give its text to --system.");
    set("system", *text, "system");
  }

  // Takes their option if it has one of these values.
  void convert(const char* theirs, const char* ours, const std::map<std::string, std::string>& values) {
    const auto found = values.find(lower_case(texts_of(job_.options.value(theirs, Json(""))).front()));
    if (found == values.end()) return;
    take({theirs});
    if (!found->second.empty()) set(ours, found->second, theirs);
  }

  void convert_values() {
    for (const char* name : {"bf16", "bfloat16"}) convert(name, "dtype", {{"true", "bfloat16"}, {"auto", ""}});
    for (const char* name : {"lr_scheduler_type", "lr_scheduler"}) {
      convert(name, "lr-scheduler", {{"constant_with_warmup", "constant"}, {"warmup_stable_decay", "wsd"}});
    }
    for (const char* name : {"optim", "optimizer"}) {
      convert(name, "optimizer", {{"adamw_torch", ""}, {"adamw_torch_fused", ""}, {"muon", "muon"}, {"sgd", "sgd"}});
    }
    convert("truncation_strategy", "overlong", {{"delete", "drop"}, {"right", "truncate"}});
    convert("excess_length_strategy", "overlong", {{"drop", "drop"}, {"truncate", "truncate"}, {"raise", "error"}});
    convert("mask_history", "loss-on", {{"true", "last-turn"}});
    convert("loss_scale", "loss-on", {{"default", ""}, {"last_round", "last-round"}});
    convert("max_steps", "max-steps", {{"-1", ""}});
    for (const char* name : {"save_strategy", "eval_strategy"}) convert(name, "", {{"steps", ""}});
    // Since transformers 5, a number of warm-up steps below 1 is a share of the run.
    if (const Json steps = job_.options.value("warmup_steps", Json()); texts_of(steps).front().starts_with("0.")) {
      set("warmup-ratio", take({"warmup_steps"}), "warmup_steps");
    }
  }

  void rename() {
    const Json options = job_.options;
    for (const auto& item : options.items()) {
      const Term* term = find_term(item.key());
      if (term == nullptr || term->kind != Term::kRenamed) continue;
      set(std::string(term->ours), take({item.key().c_str()}), item.key());
    }
  }

  // Where they differ from gloam's.
  Json defaults() const {
    const std::string objective = text("objective");
    const bool samples = objective == "grpo";
    Json values{{"lr-scheduler", "linear"}, {"epochs", 3}, {"overlong", samples ? "drop" : "truncate"}};
    if (samples) values["clip-high"] = result_.recipe.value("clip-low", Json(0.2));
    if (is(Trainer::kSwift) || is(Trainer::kTrl)) values["lora-dropout"] = 0.05;
    switch (job_.trainer) {
      case Trainer::kSwift:
        values.update({{"lr-scheduler", "cosine"}, {"overlong", "drop"}, {"weight-decay", 0.1}, {"adam-beta2", 0.95}});
        values.update({{"learning-rate", text("tuner") == "lora" ? 1e-4 : 1e-5}, {"lora-rank", 8}, {"lora-alpha", 32}});
        if (samples) values["beta"] = 0.04;
        if (objective == "simpo") values["simpo-gamma"] = 1;
        break;
      case Trainer::kLlamaFactory:
        values.update({{"learning-rate", 5e-5}, {"lora-rank", 8}, {"max-length", 2048}});
        if (objective == "simpo") values["beta"] = 0.1;
        break;
      case Trainer::kAxolotl:
        values.update({{"lr-scheduler", "cosine"}, {"epochs", 1}, {"overlong", "drop"}, {"max-length", 512}});
        if (!has("warmup-steps")) values["warmup-ratio"] = 0.03;
        break;
      case Trainer::kTrl:
        values.update({{"learning-rate", objective == "sft" ? 2e-5 : 1e-6}, {"lora-alpha", 32}});
        values[samples ? "max-new-tokens" : "max-length"] = samples ? 512 : 1024;
        break;
    }
    return values;
  }

  void add_defaults() {
    Json values = defaults();
    values.update(result_.recipe);
    result_.recipe = values;
    if (is(Trainer::kSwift) && !take_flag({"use_hf"})) {
      note(
          "ms-swift's hub ids are ModelScope's, and gloam's are Hugging Face's. Check that they name the same things.");
    }
    if (is(Trainer::kTrl) && text("objective") == "sft" && !take_flag({"assistant_only_loss"})) {
      note("TRL puts loss on the whole of a conversation, and gloam only on the assistant's turns.");
    }
  }

  // Their batch is one device's, and under GRPO it counts answers.
  void count_batch() {
    const bool counts_one = is(Trainer::kSwift) || is(Trainer::kAxolotl);
    const int64_t own = take_count({"per_device_train_batch_size", "micro_batch_size"}, counts_one ? 1 : 8);
    int64_t replicas = devices_;
    for (const char* axis : {"tensor-parallel", "context-parallel", "pipeline-parallel"}) {
      replicas /= result_.recipe.value(axis, int64_t{1});
    }
    require<UsageError>(replicas > 0, "this job splits a sample over more than ", counted(devices_, "device"),
                        ". Say how many it has with --devices.");
    const int64_t usual = is(Trainer::kSwift) ? (15 / (own * replicas)) + 1 : 1;  // ms-swift reaches 16 samples
    const int64_t samples = take_count({"gradient_accumulation_steps"}, usual) * own * replicas;
    if (text("objective") == "grpo") {
      return set("batch-size", concat(samples / result_.recipe.value("num-generations", int64_t{8})), "The batch");
    }
    const bool packs =
        text("objective") == "sft" && has("max-length") && take_flag({"packing", "sample_packing", "neat_packing"});
    if (!packs) return set("batch-size", concat(samples), "The batch");
    const auto length = result_.recipe["max-length"].get<double>();
    set("batch-tokens", fixed(static_cast<double>(samples) * length, 0), "The batch");
  }

  // It would be refused.
  void settle_dropout() {
    Json& recipe = result_.recipe;
    if (text("tuner") != "lora" || recipe.value("lora-dropout", 0.0) == 0) return;
    const std::string targets = join(texts_of(recipe.value("target-modules", Json(""))));
    const auto has_target = [&](const char* name) { return targets.find(name) != std::string::npos; };
    if (text("objective") != "sft") {
      note("lora_dropout is left out, since only SFT takes it.");
    } else if (std::ranges::any_of(std::array{"kv_b_proj", "experts", "lm_head"}, has_target)) {
      note("lora_dropout is left out, since kv_b_proj, routed experts and the head take none.");
    } else {
      if (targets != "all-linear") return;
      recipe["target-modules"] = Json::array({"served"});
      return note("The targets are those of all-linear that servers apply, since kv_b_proj takes no dropout.");
    }
    recipe.erase("lora-dropout");
  }

  // ms-swift writes SOURCE#N.
  void limit_rows() {
    if (row_counts_.size() > 1) {
      return note("The datasets have different numbers of rows, and --max-rows is one for all. All rows are used.");
    }
    if (row_counts_.empty() || row_counts_.begin()->empty()) return;
    set("max-rows", *row_counts_.begin(), "The number of rows");
    note("ms-swift draws its number of rows at random, and --max-rows takes the first.");
  }

  void drop_what_cannot_act() {
    Json& recipe = result_.recipe;
    if (text("tuner") != "lora") {
      for (const char* name : {"lora-rank", "lora-alpha", "lora-dropout", "use-rslora", "modules-to-save"}) {
        recipe.erase(name);
      }
    }
    if (has("max-steps")) recipe.erase("epochs");
    if (recipe.value("warmup-steps", 0) > 0) recipe.erase("warmup-ratio");
    if (recipe.value("eval-share", 0.0) > 0 || has("eval-dataset")) return;
    recipe.erase("eval-share");
    for (const char* name : {"eval-steps", "keep-best"}) {
      if (recipe.erase(name) > 0) note("The job has nothing to evaluate on, so the recipe has no ", name, ".");
    }
  }

  // What is switched off, or not needed, shares one sentence.
  void explain_the_rest() {
    Texts needless;
    for (const auto& item : job_.options.items()) {
      const Term* term = find_term(item.key());
      const std::string value = lower_case(join(texts_of(item.value())));
      const bool is_off = value == "false" || value == "none" || value == "0" || value == "0.0";
      if (term == nullptr) {
        note(item.key(), " has no counterpart that gloam knows of.");
      } else if (term->kind == Term::kNeedless || is_off) {
        needless.push_back(item.key());
      } else {
        note(item.key(), term->kind == Term::kMissing ? " " : " is left out. It ", explain(*term));
      }
    }
    if (!needless.empty()) note("These are not needed: ", join(needless), ".");
  }

  Job job_;
  int64_t devices_;
  std::set<std::string> row_counts_;  // of the datasets to train on, with an empty one for all rows
  Translation result_;
};

}  // namespace

Translation translate(Job job, int64_t devices) { return Translator(std::move(job), devices).run(); }

}  // namespace gloam::cli::foreign
