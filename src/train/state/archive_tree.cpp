#include "train/state/archive_tree.h"

#include <torch/csrc/jit/api/module.h>
#include <torch/serialize/archive.h>

#include <algorithm>
#include <cctype>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "train/state/state_fields.h"

namespace refleet::detail {
namespace {

using torch::serialize::InputArchive;
using torch::serialize::OutputArchive;

InputArchive reopened(OutputArchive& written, std::optional<c10::Device> device) {
  std::stringstream bytes;
  written.save_to(bytes);
  InputArchive archive;
  archive.load_from(bytes, device);
  return archive;
}

/// A nested archive becomes a dict, and a value a tuple that holds it.
StateDict to_tree(const c10::ivalue::Object& archive) {
  StateDict tree = make_state_dict();
  for (std::size_t slot = 0; slot < archive.slots().size(); ++slot) {
    const c10::IValue& value = archive.getSlot(slot);
    tree.insert(archive.type()->getAttributeName(slot),
                value.isObject() ? c10::IValue(to_tree(value.toObjectRef()))
                                 : c10::ivalue::Tuple::create(value));
  }
  return tree;
}

void fill(OutputArchive& archive, const c10::IValue& tree) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || std::string_view("_/-. ").find(letter) != std::string::npos;
  };
  for (const auto& entry : tree.toGenericDict()) {
    const std::string& key = entry.key().toStringRef();
    // Keys become part of the archive's source text.
    if (!std::ranges::all_of(key, is_plain)) {
      throw std::invalid_argument("its optimizer state has a key with unusual letters");
    }
    if (entry.value().isTuple()) {
      archive.write(key, with_item_types(entry.value().toTupleRef().elements().at(0)));
    } else {
      OutputArchive nested(archive.compilation_unit());
      fill(nested, entry.value());
      archive.write(key, nested);
    }
  }
}

}  // namespace

c10::IValue with_item_types(const c10::IValue& value) {
  if (!value.isList()) {
    return value;
  }
  const c10::ArrayRef<c10::IValue> items = value.toListRef();
  const auto is_like_first = [&](const c10::IValue& item) {
    return item.tagKind() == items[0].tagKind();
  };
  if (!std::ranges::all_of(items, is_like_first)) {
    return value;
  }
  c10::impl::GenericList list(items.empty() || items[0].isTensor()
                                  ? c10::TensorType::get()
                                  : with_item_types(items[0]).type());
  for (const c10::IValue& item : items) {
    list.push_back(with_item_types(item));
  }
  return list;
}

void load_replacing_state(torch::optim::Optimizer& optimizer, InputArchive& archive) {
  auto earlier = std::exchange(optimizer.state(), {});
  try {
    optimizer.load(archive);
  } catch (...) {
    optimizer.state() = std::move(earlier);
    throw;
  }
}

c10::IValue save_to_tree(const torch::optim::Optimizer& optimizer) {
  OutputArchive whole(std::make_shared<torch::jit::CompilationUnit>());
  OutputArchive own(whole.compilation_unit());
  optimizer.save(own);
  whole.write("optimizer", own);
  c10::IValue archive;
  reopened(whole, c10::kCPU).read("optimizer", archive);
  if (archive.toObjectRef().slots().empty()) {
    throw std::invalid_argument(
        c10::demangle(typeid(optimizer).name()) +
        " saves nothing, so its state and rates would be lost. Override its save() and load()");
  }
  return to_tree(archive.toObjectRef());
}

void require_own_save(const torch::optim::Optimizer& optimizer) {
  if (!c10::demangle(typeid(optimizer).name()).starts_with("torch::optim::")) {
    save_to_tree(optimizer);
  }
}

void load_from_tree(torch::optim::Optimizer& optimizer, const c10::IValue& tree,
                    c10::Device device) {
  OutputArchive written(std::make_shared<torch::jit::CompilationUnit>());
  fill(written, tree);
  InputArchive archive = reopened(written, device);
  load_replacing_state(optimizer, archive);
}

}  // namespace refleet::detail
