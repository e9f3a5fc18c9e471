// What the trainer needs of the file system. Each failure is an Error with the path and the system's cause.
#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>
#include <vector>

namespace poolgrad::trainer {

using Path = std::filesystem::path;

std::string shown(const Path& path);

// zlib's CRC-32, which goes on from `before`.
uint32_t checksum(std::string_view bytes, uint32_t before = 0);

std::ifstream open_to_read(const Path& path);
// Fewer bytes only at the end. It never takes more memory than the stream fills.
std::string read_some(std::istream& stream, uint64_t most);

class File {
 public:
  enum class Mode { Read, Create };
  File(Path path, Mode mode);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  // Waits for other holders. The lock ends with this object, or with the process.
  void lock();
  void write_durably(const std::vector<std::string_view>& pieces);
  std::string_view map();
  // Reading the mapping of a file that has been cut short would end the process.
  void check_mapping() const;

 private:
  [[noreturn]] void refuse(const char* verb) const;
  uint64_t size() const;

  Path path_;
  intptr_t handle_;
  std::string_view mapping_;
};

// Leaves the old file or the whole new one. The caller keeps other writers away.
void replace_file(const Path& path, const std::vector<std::string_view>& pieces);

}  // namespace poolgrad::trainer
