// One small chart: stacked bars for amounts, lines for means.

import { h } from "./dom.js";

const WIDTH = 310, HEIGHT = 124, TOP = 10, BOTTOM = 104;
const CHARACTER_WIDTH = 7, LABEL_GAP = 6;

// A series is {name, colour, values}, with a value for each time. NaN is a gap.
export function chart({ title, headline, format, axisFormat = format, stacked, ceiling, times, timeLabel, series }) {
  const valuesAt = (index) => series.map(({ values }) => values[index] || 0);
  const heightAt = (index) => (stacked ? sum(valuesAt(index)) : Math.max(...valuesAt(index)));
  const top = ceiling ?? roundUp(Math.max(...times.map((_, index) => heightAt(index))));
  const ticks = top ? [0, top / 2, top] : [0];
  const left = LABEL_GAP + CHARACTER_WIDTH * Math.max(3, ...ticks.map((value) => axisFormat(value).length));
  const step = (WIDTH - left) / times.length;
  const x = (index) => left + index * step;
  const y = (value) => BOTTOM - ((BOTTOM - TOP) * value) / (top || 1);

  const grid = ticks.map((value) => [
    h("line", { x1: left, x2: WIDTH, y1: y(value), y2: y(value) }),
    h("text", { x: left - LABEL_GAP, y: y(value) + 3, "text-anchor": "end" }, axisFormat(value)),
  ]);
  const bars = ({ values }, position) => values.map((value, index) => {
    const upper = y(sum(valuesAt(index).slice(0, position + 1)));
    return value > 0 && h("rect", { x: x(index), y: upper, width: step * 0.75, height: BOTTOM - y(value) });
  });
  const line = ({ values }) => {
    const moves = values.map((value, index) => {
      const verb = Number.isFinite(values[index - 1]) ? "L" : "M";
      return Number.isFinite(value) ? `${verb}${x(index + 0.4)},${y(value)}h0` : "";
    });
    return h("path", { d: moves.join("") });
  };
  const columns = times.map((time, index) => {
    const lines = [timeLabel(time), ...series.map(({ name, values }) => `${name}: ${format(values[index])}`)];
    return h("rect", { class: "column", x: x(index), y: 0, width: step, height: BOTTOM }, h("title", {}, lines.join("\n")));
  });
  return h("figure", { class: "card" },
    h("figcaption", {}, title, h("strong", {}, headline)),
    h("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${title} over time` },
      h("g", {}, grid),
      h("text", { x: left, y: HEIGHT - 5 }, timeLabel(times[0])),
      h("text", { x: WIDTH, y: HEIGHT - 5, "text-anchor": "end" }, "now"),
      h("g", {}, columns),
      h("g", { "pointer-events": "none" },
        series.map((each, position) => h("g", { class: each.colour }, stacked ? bars(each, position) : line(each))))));
}

export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

function roundUp(value) {
  if (!(value > 0)) return 0;
  const magnitude = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 4, 6, 10].find((digit) => digit * magnitude >= value) * magnitude;
}
