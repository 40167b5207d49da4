#include "report/chart.h"

#include <algorithm>
#include <cmath>

#include "base/format.h"

namespace refleet::detail {
namespace {

constexpr double kLeft = 60;
constexpr double kRight = 840;
constexpr double kTop = 36;
constexpr double kBottom = 290;
constexpr double kLegendWidth = 150;

struct Axis {
  /// Three to eight ticks, at round numbers.
  explicit Axis(double most) {
    most = most > 0 ? most : 1;
    const double decade = std::pow(10, std::floor(std::log10(most)));
    step = decade * (most > 7 * decade     ? 2
                     : most > 3.5 * decade ? 1
                     : most > 1.4 * decade ? 0.5
                                           : 0.2);
    ticks = static_cast<int>(std::ceil(most / step));
  }

  [[nodiscard]] double share(double value) const { return value / (step * ticks); }

  double step;
  int ticks;
};

}  // namespace

std::string escape_html(std::string_view text) {
  std::string escaped;
  for (const char letter : text) {
    const bool is_markup = std::string_view("<>&\"'").find(letter) != std::string_view::npos;
    escaped += is_markup ? format("&#{};", static_cast<int>(letter)) : std::string(1, letter);
  }
  return escaped;
}

std::string draw_chart(const std::vector<Series>& series, std::string_view x_label,
                       std::string_view y_label) {
  Series::Point most;
  for (const Series& line : series) {
    for (const auto& [x, y] : line.points) {
      most = {.x = std::max(most.x, x), .y = std::max(most.y, y)};
    }
  }
  const Axis across(most.x);
  const Axis up(most.y);
  const auto left = [&](double x) { return kLeft + ((kRight - kLeft) * across.share(x)); };
  const auto top = [&](double y) { return kBottom - ((kBottom - kTop) * up.share(y)); };

  std::string svg = format(
      R"(<svg viewBox="0 0 860 336" role="img" aria-label="{0} against {1}">)"
      R"svg(<text x="450" y="330" text-anchor="middle">{1}</text>)svg"
      R"svg(<text transform="translate(14 163) rotate(-90)" text-anchor="middle">{0}</text>)svg",
      escape_html(y_label), escape_html(x_label));
  for (int tick = 0; tick <= up.ticks; ++tick) {
    svg += format(R"(<path class="grid" d="M{0} {2:.1f}H{1}"/>)"
                  R"(<text x="{0}" y="{2:.1f}" dx="-6" dy="4" text-anchor="end">{3:g}</text>)",
                  kLeft, kRight, top(tick * up.step), tick * up.step);
  }
  for (int tick = 0; tick <= across.ticks; ++tick) {
    svg += format(R"(<text x="{:.1f}" y="{}" dy="18" text-anchor="middle">{:g}</text>)",
                  left(tick * across.step), kBottom, tick * across.step);
  }
  for (double legend = kLeft; const Series& line : series) {
    svg += format(R"(<g class="{0}"><circle cx="{1}" cy="14" r="5"/>)"
                  R"(<text x="{1}" y="18" dx="10">{2}</text><polyline points=")",
                  line.css_class, legend + 5, escape_html(line.name));
    std::string dots;
    for (const auto& [x, y] : line.points) {
      svg += format("{:.1f},{:.1f} ", left(x), top(y));
      dots += format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="5"/>)", left(x), top(y));
    }
    svg += format(R"("/>{}</g>)", line.has_dots ? dots : "");
    legend += kLegendWidth;
  }
  return svg + "</svg>\n";
}

}  // namespace refleet::detail
