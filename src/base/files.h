// Files, with errors that name them, and folders that appear whole or not at all.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace gloam {

namespace fs = std::filesystem;

// An open file descriptor.
class File {
 public:
  File(fs::path path, int flags);  // flags as for open(2)
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  int descriptor() const { return descriptor_; }
  int64_t size() const;
  void resize(int64_t size) const;
  void write_at(int64_t offset, std::string_view bytes) const;
  void append(std::string_view bytes) const { write_at(size(), bytes); }
  void sync() const;

 private:
  fs::path path_;
  int descriptor_;
};

// A file mapped for reading. Pages are read when touched, and the kernel may drop them again. So the mapping shows
// whatever another program writes into the file, though not a file that takes its name: see `changed_mapping`.
// Touching a page that the file has lost ends the process with status 1, and with a message that names the file.
class MappedFile {
 public:
  explicit MappedFile(const fs::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::string_view bytes() const { return {data_, size_}; }

  // Takes the pages of `part` out of this process's resident set. They come back if touched again.
  void release(std::string_view part) const;

 private:
  char* data_ = nullptr;
  size_t size_ = 0;
};

// A file that was written to, cut short or lost while this process had it mapped, now or earlier. Whatever has been
// computed from it since the last call may be wrong.
std::optional<fs::path> changed_mapping();

// Fails, naming such a file. It comes after the last read, and before a result is shown or given its name.
void require_unchanged_mappings();

[[noreturn]] void refuse_changed(const fs::path& mapped);

// While one exists, a mapped file that has lost pages reads as zeros and the process goes on. For a caller that has
// work to save, and that asks for `changed_mapping` before it uses what it has computed.
class LostPagesAsZeros {
 public:
  LostPagesAsZeros();
  LostPagesAsZeros(const LostPagesAsZeros&) = delete;
  LostPagesAsZeros& operator=(const LostPagesAsZeros&) = delete;
  ~LostPagesAsZeros();
};

// Keeps other gloam commands from writing to an --output-dir, which it creates, for as long as it exists.
class FolderLock {
 public:
  explicit FolderLock(const fs::path& folder);

 private:
  File folder_;
};

// Sorted, and empty if there is no such folder.
std::vector<fs::path> list_folder(const fs::path& folder);

std::string read_file(const fs::path& path);

// Replaces the file in one step: a reader sees the old content or the new.
void write_file(const fs::path& path, std::string_view content);

// Where a folder is built before `publish` gives it its name. The name is hidden, and the same on every rank.
fs::path staging_path(const fs::path& folder);

// An empty staging folder, cleared of what an interrupted attempt left.
void begin_staging(const fs::path& folder);

// Moves the staged folder into place, instead of any folder of that name.
void publish(const fs::path& folder);

// Whether `path` is `folder` or lies inside it, with links resolved.
bool lies_within(const fs::path& path, const fs::path& folder);

}  // namespace gloam
