"""The reference pages match the source, and every public Python name is documented."""

import ast
import runpy
from pathlib import Path

import pytest

TOOL = runpy.run_path(str(Path(__file__).resolve().parents[3] / "tools" / "reference.py"))
PAGES = TOOL["pages"]()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_page_is_current(page):
    if page.read_text() != PAGES[page]:
        pytest.fail(f"docs/{page.name} is stale. Renew it with: python tools/reference.py")


def test_every_public_python_name_has_a_docstring():
    definitions = TOOL["python_definitions"]()
    assert [name for name, node in definitions if not ast.get_docstring(node)] == []


def test_only_public_cpp_declarations_are_listed_and_without_bodies():
    header = """
        namespace refleet {
        namespace detail {
        void hidden();
        }  // namespace detail
        /// Counts.
        class Counter {
         public:
          explicit Counter(Options options = {}) : count_(0) {}
          /// So far.
          int count() const {
            if (true) {
              return count_;
            }
          }

         private:
          int count_;
        };
        }  // namespace refleet
    """
    (counter,) = TOOL["parse_scope"](iter(header.splitlines()), is_public=True)
    assert counter.comment == ["Counts."]
    assert [(member.comment, member.code) for member in counter.members] == [
        ([], "explicit Counter(Options options = {});"),
        (["So far."], "int count() const;"),
    ]
