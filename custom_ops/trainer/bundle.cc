#include "trainer/bundle.h"

#include <algorithm>

namespace poolgrad::trainer {
namespace {

constexpr int64_t kFormat = 1;
constexpr size_t kLargestScalar = 4096;

Range read_range(const Json& entry) {
  Range range;
  if (entry.is_null()) return range;
  if (!entry["low"].is_null()) range.low = entry["low"].number();
  if (!entry["high"].is_null()) range.high = entry["high"].number();
  for (const Json& item : entry["also"].items()) range.also.push_back(item.number());
  range.expected = entry["expected"].string();
  return range;
}

int read_type(const Json& entry) {
  traits_of(entry["type"].integer());
  return static_cast<int>(entry["type"].integer());
}

Json read_contents(std::string_view manifest) {
  Json whole;
  try {
    whole = Json::parse(manifest);
  } catch (const Error& error) {
    fail("it is damaged or truncated, as ", error.what());
  }
  if (const int64_t format = whole["format"].integer(); format != kFormat) {
    fail("the bundle has format ", format, ", and this library reads format ", kFormat,
         format > kFormat ? "; upgrade the library" : "");
  }
  const size_t start = manifest.find("\"contents\"");
  if (start == std::string_view::npos || checksum(manifest.substr(start)) != whole["checksum"].integer()) {
    fail("it is damaged, as its checksum is wrong");
  }
  return whole["contents"];
}

bool starts_with(const std::string& slot, const char* kind) { return slot.rfind(kind, 0) == 0; }

}  // namespace

Bundle::Bundle(std::string_view manifest) {
  const Json contents = read_contents(manifest);
  facts = contents["facts"];
  for (const auto& [name, entry] : contents["files"].members()) {
    if (name.find_first_not_of("abcdefghijklmnopqrstuvwxyz-.") != std::string::npos) {
      fail(quoted_name(name), " is not the name of a bundle's file");
    }
    files[name] = {entry["bytes"].integer(), entry["checksum"].integer()};
  }
  for (const Json& entry : contents["frozen"].items()) {
    frozen_.emplace_back(&declare("frozen:" + entry["name"].string(), entry), entry["offset"].integer());
  }
  for (const char* kind : {"scalars", "numbers"}) {
    for (const Json& entry : contents[kind].items()) {
      Tensor& number = declare((kind[0] == 's' ? "state:" : "number:") + entry["name"].string(), entry);
      if (number.bytes > kLargestScalar) fail("a counter has the shape ", number.dims);
      number.allocate();
    }
  }
  for (const Json& entry : contents["state"].items()) declare("state:" + entry["name"].string(), entry);
  for (const Json& entry : contents["scalars"].items()) scalars.push_back(read_stored(entry));
  for (const Json& entry : contents["state"].items()) state.push_back(read_stored(entry));
  for (const Json& entry : contents["inputs"].items()) inputs.push_back(read_input(entry));
  for (const auto& [name, entry] : contents["graphs"].members()) graphs[name] = read_graph(entry);
}

Tensor& Bundle::declare(const std::string& slot, const Json& entry) {
  const auto [place, is_new] = tensors_.try_emplace(slot);
  if (!is_new) fail("it names ", quoted_name(slot), " twice");
  Tensor& declared = place->second;
  declared.type = read_type(entry);
  declared.dims = entry["dims"].integers();
  declared.bytes = bytes_of(declared.type, declared.dims);
  return declared;
}

Stored Bundle::read_stored(const Json& entry) {
  static const std::map<std::string, Stored::Role> roles = {{"weight", Stored::Role::Weight},
                                                            {"statistic", Stored::Role::Statistic},
                                                            {"moment", Stored::Role::Moment},
                                                            {"accumulator", Stored::Role::Accumulator}};
  Stored stored;
  stored.name = entry["name"].string();
  stored.tensor = &tensor("state:" + stored.name);
  stored.range = read_range(entry["range"]);
  if (const auto role = roles.find(entry["role"].string()); role != roles.end()) stored.role = role->second;
  for (const Json& name : entry["followers"].items()) {
    stored.followers.push_back(&tensor("state:" + name.string()));
  }
  if (stored.role == Stored::Role::Accumulator) stored.gradient = &result(entry["gradient"].string());
  return stored;
}

Input Bundle::read_input(const Json& entry) {
  Input input;
  input.name = entry["name"].string();
  input.tensor = &tensors_["data:" + input.name];
  input.type = read_type(entry);
  if (!entry["dims"].is_null()) input.dims = entry["dims"].integers();
  if (!entry["default"].is_null()) input.fallback = &tensor("frozen:" + entry["default"].string());
  input.batch_axis = entry["batch_axis"].integer();
  input.is_tied = entry["is_tied"].is_true();
  input.is_answer = entry["is_answer"].is_true();
  for (const Json& range : entry["ranges"].items()) input.ranges.push_back(read_range(range));
  if (input.ranges.empty()) input.ranges.emplace_back();
  for (Range& range : input.ranges) {
    range.takes_nan = entry["takes_nan"].is_true();
    range.takes_minus_infinity = entry["takes_minus_infinity"].is_true();
  }
  return input;
}

Graph Bundle::read_graph(const Json& entry) {
  Graph read;
  read.file = entry["file"].string();
  if (!files.count(read.file)) fail("it has no checksum of ", quoted_name(read.file));
  const auto find = [&](const Json& slot) {
    return starts_with(slot.string(), "result:") ? &result(slot.string()) : &tensor(slot.string());
  };
  for (const auto& [port, slot] : entry["inputs"].members()) read.inputs.push_back({port, find(slot)});
  for (const Json& pair : entry["outputs"].items()) {
    const bool is_in_place = starts_with(pair["to"].string(), "state:");
    read.outputs.push_back(
        {{pair["port"].string(), is_in_place ? find(pair["to"]) : &result(pair["to"].string())},
         is_in_place});
  }
  for (const auto& [name, slot] : entry["copies"].members()) {
    read.copies.emplace_back(&result(slot.string()), &tensor("state:" + name));
  }
  return read;
}

Tensor& Bundle::result(const std::string& slot) {
  if (!starts_with(slot, "result:")) fail(quoted_name(slot), " cannot take a result");
  const auto [place, is_new] = tensors_.try_emplace(slot);
  if (is_new) results.push_back(&place->second);
  return place->second;
}

Tensor& Bundle::tensor(const std::string& slot) {
  const auto found = tensors_.find(slot);
  if (found == tensors_.end()) fail("the manifest lacks ", quoted_name(slot));
  return found->second;
}

const Graph& Bundle::graph(const std::string& name) const {
  const auto found = graphs.find(name);
  if (found == graphs.end()) fail("the bundle has no graph to ", name);
  return found->second;
}

void Bundle::attach(std::string_view frozen) {
  for (const auto& [each, offset] : frozen_) {
    if (offset > frozen.size() || each->bytes > frozen.size() - offset || offset % sizeof(double) != 0) {
      fail(kFrozenFile, " does not hold the tensors that the manifest lists");
    }
    each->data = const_cast<char*>(frozen.data()) + offset;
  }
}

void Bundle::verify(const Path& folder, const std::string& file) const {
  reading(folder / file, [&](std::istream& stream) {
    Summary found{0, 0};
    for (std::vector<char> chunk(size_t{1} << 16); stream; found.bytes += stream.gcount()) {
      stream.read(chunk.data(), static_cast<std::streamsize>(chunk.size()));
      found.checksum = checksum({chunk.data(), static_cast<size_t>(stream.gcount())}, found.checksum);
    }
    const Summary& expected = files.at(file);
    if (found.bytes != expected.bytes) {
      fail("it is truncated or damaged: it has ", found.bytes, " bytes, expected ", expected.bytes);
    }
    if (found.checksum != expected.checksum) fail("it is damaged, as its checksum is wrong");
  });
}

}  // namespace poolgrad::trainer
