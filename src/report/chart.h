// Line charts in SVG.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace refleet::detail {

struct Series {
  struct Point {
    double x = 0;
    double y = 0;
  };

  std::string name;
  /// Of the page's style sheet.
  std::string css_class;
  std::vector<Point> points;
  bool has_dots = false;
};

/// Both axes start at zero.
std::string draw_chart(const std::vector<Series>& series, std::string_view x_label,
                       std::string_view y_label);

std::string escape_html(std::string_view text);

}  // namespace refleet::detail
