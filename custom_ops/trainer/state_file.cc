#include "trainer/state_file.h"

#include <cstring>

namespace poolgrad::trainer {
namespace {

constexpr char kMetadata[] = "__metadata__";
constexpr char kScalarsKey[] = "onnx_poolgrad.scalars";
constexpr char kPositionKey[] = "onnx_poolgrad.position";
constexpr char kChecksumKey[] = "onnx_poolgrad.checksum";
constexpr uint64_t kLongestHeader = 100'000'000;  // safetensors' own limit

// With the length that comes before it.
std::string read_header(std::istream& stream) {
  uint64_t length = 0;
  std::string header = read_some(stream, sizeof length);
  std::memcpy(&length, header.data(), header.size());
  if (length <= kLongestHeader) header += read_some(stream, length);
  if (length > kLongestHeader || header.size() != sizeof length + length) {
    fail("it is truncated, or not a safetensors file");
  }
  return header;
}

// What only one of the two states is no conflict.
void check_agreement(const Json& own, const Json& other, const std::string& where) {
  if (own.is_object() && other.is_object()) {
    const Json::Members others = other.members();
    for (const auto& [key, member] : own.members()) {
      if (others.count(key)) check_agreement(member, others.at(key), where + " " + printable(key));
    }
  } else if (own.dump() != other.dump()) {
    fail("it was trained with another graph:", where, " is ", printable(other.dump()), ", expected ",
         printable(own.dump()));
  }
}

template <class Numbers>
Json list_of(const Numbers& numbers) {
  std::vector<Json> items;
  items.reserve(numbers.size());
  for (const auto number : numbers) items.push_back(Json::of(static_cast<double>(number)));
  return Json::of(std::move(items));
}

}  // namespace

StateFile::StateFile(Bundle& bundle, std::istream& stream) : bundle_(bundle), header_(read_header(stream)) {
  Json::Members entries = Json::parse(std::string_view(header_).substr(sizeof(uint64_t))).members();
  if (entries[kMetadata].is_object()) metadata_ = entries[kMetadata].members();
  entries.erase(kMetadata);
  if (!metadata_.count(kScalarsKey) || !metadata_.count(kPositionKey)) {
    fail("it has no counters; write it with Trainer.save_state");
  }
  check_meaning();
  read_scalars();
  read_tensors(std::move(entries), stream);
  // Another tool may have edited the tensors and kept the metadata, but not the layout.
  const bool is_ours = static_cast<int64_t>(header_.size()) == bundle_.facts["header_bytes"].integer();
  if (is_ours && metadata_[kChecksumKey].dump() !=
                     Json::of(text(checksum_with(metadata_[kScalarsKey].string()))).dump()) {
    fail("it is damaged, as its checksum is wrong");
  }
  new_header(0);  // Better to fail now than after the training.
}

void StateFile::check_meaning() const {
  for (const auto& [key, own] : bundle_.facts["meaning"].members()) {
    if (metadata_.count(key)) {
      check_agreement(Json::parse(own.string()), Json::parse(metadata_.at(key).string()),
                      " " + printable(key));
    }
  }
}

void StateFile::read_scalars() {
  const Json given = Json::parse(metadata_[kScalarsKey].string());
  for (Stored& scalar : bundle_.scalars) {
    const Json& entry = given[scalar.name];
    const std::vector<Json> items = entry.is_list() ? entry.items() : std::vector<Json>{entry};
    if (entry.is_null() || items.size() != scalar.tensor->count()) {
      fail("it lacks ", quoted_name(scalar.name), ", so it is the state of another graph");
    }
    for (size_t i = 0; i < items.size(); ++i) scalar.tensor->set(items[i].number(), i);
    scalar.range.check(scalar.name, *scalar.tensor);
  }
}

void StateFile::read_tensors(Json::Members entries, std::istream& stream) {
  const auto start = static_cast<int64_t>(header_.size());
  const int64_t room = static_cast<int64_t>(stream.seekg(0, std::ios::end).tellg()) - start;
  int64_t total = 0;
  for (const Stored* stored : saved()) {
    const auto found = entries.extract(stored->name);
    if (!found) fail("it lacks ", quoted_name(stored->name), ", so it is damaged or of another graph");
    const Json& entry = found.mapped();
    Tensor& tensor = *stored->tensor;
    const char* type = traits_of(tensor.type).in_safetensors;
    if (entry["dtype"].string() != type || entry["shape"].integers() != tensor.dims) {
      fail(quoted_name(stored->name), " is ", printable(entry["dtype"].string()), " ",
           entry["shape"].integers(), ", expected ", type, " ", tensor.dims);
    }
    const std::vector<int64_t> span = entry["data_offsets"].integers();
    const auto bytes = static_cast<int64_t>(tensor.bytes);
    total += bytes;
    if (span.size() != 2 || span[0] < 0 || total > room || span[0] > room - bytes ||
        span[1] != span[0] + bytes) {
      fail("it is truncated or damaged, and does not hold all of ", quoted_name(stored->name));
    }
    tensor.allocate();
    if (!stream.seekg(start + span[0]).read(tensor.data, bytes)) fail("reading it failed");
  }
  if (!entries.empty()) {
    fail("it also has ", quoted_name(entries.begin()->first), ", so it is the state of another graph");
  }
  if (total != room) fail("it is damaged: it has ", room, " bytes of tensors, expected ", total);
}

std::vector<const Stored*> StateFile::saved() const {
  const bool is_between_updates = bundle_.tensor("state:recipe/accumulated_share").get() != 0;
  std::vector<const Stored*> list;
  for (const Stored& stored : bundle_.state) {
    if (is_between_updates || stored.role != Stored::Role::Accumulator) list.push_back(&stored);
  }
  return list;
}

std::string StateFile::scalars_text() const {
  Json::Members scalars;
  for (const Stored& scalar : bundle_.scalars) {
    std::vector<double> items(scalar.tensor->count());
    for (size_t i = 0; i < items.size(); ++i) items[i] = scalar.tensor->get(i);
    scalars[scalar.name] = scalar.tensor->dims.empty() ? Json::of(items[0]) : list_of(items);
  }
  return Json::of(scalars).dump();
}

uint32_t StateFile::checksum_with(const std::string& scalars) const {
  uint32_t sum = checksum(scalars);
  for (const Stored* stored : saved()) sum = checksum(stored->tensor->view(), sum);
  return sum;
}

std::string StateFile::new_header(uint32_t sum) const {
  Json::Members metadata = metadata_, entries;
  Json::Members position = Json::parse(metadata[kPositionKey].string()).members();
  position["steps"] = Json::of(bundle_.tensor("state:recipe/steps").get());
  metadata[kPositionKey] = Json::of(Json::of(position).dump());
  metadata[kScalarsKey] = Json::of(scalars_text());
  metadata[kChecksumKey] = Json::of(text(sum));
  entries[kMetadata] = Json::of(metadata);
  size_t offset = 0;
  for (const Stored* stored : saved()) {
    const Tensor& tensor = *stored->tensor;
    entries[stored->name] = Json::of(
        Json::Members{{"dtype", Json::of(traits_of(tensor.type).in_safetensors)},
                      {"shape", list_of(tensor.dims)},
                      {"data_offsets", list_of(std::vector<size_t>{offset, offset + tensor.bytes})}});
    offset += tensor.bytes;
  }
  std::string header = Json::of(entries).dump();
  const uint64_t length = static_cast<uint64_t>(bundle_.facts["header_bytes"].integer()) - sizeof length;
  if (length > kLongestHeader || header.size() > length) {
    fail("its metadata is too long for this bundle; make a new one with `onnx-poolgrad bundle --state`");
  }
  header.resize(length, ' ');
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header;
}

void StateFile::save(const Path& folder) {
  std::string header = new_header(checksum_with(scalars_text()));
  std::vector<std::string_view> pieces{header};
  for (const Stored* stored : saved()) pieces.push_back(stored->tensor->view());

  File manifest(folder / kManifestFile, File::Mode::Read);
  manifest.lock();
  const Path path = folder / kStateFile;
  if (std::error_code ignored; std::filesystem::exists(path, ignored)) {
    if (std::ifstream stream = open_to_read(path); read_some(stream, header_.size()) != header_) {
      fail("cannot write ", shown(path), ": another trainer has saved there since this one read it");
    }
  }
  replace_file(path, pieces);
  header_ = std::move(header);
}

}  // namespace poolgrad::trainer
